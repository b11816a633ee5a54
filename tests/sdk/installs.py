"""The SDKs under test, each installed on first use and kept. Run as a script, it installs them all."""

import os
import shutil
import subprocess
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]
CACHE = Path(os.environ.get("SANDGATE_TEST_CACHE", REPOSITORY / "target/test-cache")).resolve()
ROCK_PYTHON_VERSIONS = ["1.11.0", "1.4.8", "0.2.1"]


def venv(*packages):
    return Path(subprocess.check_output([REPOSITORY / "tools/venv", *packages], text=True).strip())


def rock_python(version):
    """The interpreter that has this release of ROCK's Python SDK."""
    return venv(f"rl-rock=={version}") / "bin/python"


def rock_typescript():
    """The module of ROCK's TypeScript SDK, in a copy that has its dependencies."""
    source = os.environ.get("SANDGATE_TEST_ROCK_TS")
    if not source:
        raise RuntimeError(
            "set SANDGATE_TEST_ROCK_TS to a folder with index.mjs and package.json of npm's rl-rock@1.2.1"
        )
    copy = CACHE / "rl-rock-ts"
    shutil.copytree(source, copy, dirs_exist_ok=True)
    if not (copy / "node_modules/.package-lock.json").exists():
        subprocess.run(["npm", "install", "--silent", "--omit=dev", "--ignore-scripts"], cwd=copy, check=True)
    return copy / "index.mjs"


def gem_packages():
    """A folder with the `gem` package and all that it imports."""
    return next(venv("gem-llm==0.1.0").glob("lib/*/site-packages"))


def e2b_javascript():
    """The module of E2B's JavaScript SDK."""
    folder = CACHE / "e2b-js"
    if not (folder / "node_modules/.package-lock.json").exists():
        subprocess.run(["npm", "install", "--silent", "--ignore-scripts", "--prefix", folder, "e2b@2.52.0"], check=True)
    return folder / "node_modules/e2b/dist/index.mjs"


def wheels(python_version, *packages):
    """The files that pip needs to install these packages with no network."""
    folder = CACHE / "-".join(["wheels", python_version, *packages])
    if not folder.exists():
        draft = folder.with_name("wheels-draft")
        download = [venv("pip") / "bin/pip", "download", "-q", "--only-binary=:all:", "--dest", draft]
        subprocess.run([*download, "--python-version", python_version, *packages], check=True)
        draft.rename(folder)
    return list(folder.iterdir())


if __name__ == "__main__":
    for release in ROCK_PYTHON_VERSIONS:
        rock_python(release)
    rock_typescript()
    e2b_javascript()
