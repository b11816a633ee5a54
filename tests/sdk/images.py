"""Container images put together from this machine's programs, so that the tests need no public registry."""

import hashlib
import io
import json
import platform
import re
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from pathlib import Path

from installs import gem_packages

GEM_IMAGE = "gem-test:1"
SHELL_IMAGE = "shell-test:1"
UNNEEDED_IN_STDLIB = {"site-packages", "test", "idlelib", "__pycache__"}


def import_shell_image(gateway):
    import_image(gateway, SHELL_IMAGE, with_libraries(["/bin/sh", "/bin/cat", "/bin/rm"]), [])


def import_gem_image(gateway):
    """The Python that runs these tests, with the `gem` package."""
    python, stdlib, packages = Path(sys.executable).resolve(), Path(sysconfig.get_path("stdlib")), gem_packages()
    files = [path for path in stdlib.rglob("*") if UNNEEDED_IN_STDLIB.isdisjoint(path.relative_to(stdlib).parts)]
    files += [python, python.with_name("python3"), *packages.rglob("*")]
    env = [f"PATH={python.parent}:/bin", f"PYTHONPATH={packages}"]
    import_image(gateway, GEM_IMAGE, with_libraries(files), env)


def with_libraries(files):
    files = {str(path) for path in files if Path(path).is_file()}
    linked = [path for path in files if "/bin/" in path or path.endswith(".so")]
    listing = subprocess.run(["ldd", *linked], capture_output=True, text=True).stdout
    return files | {str(Path(path).absolute()) for path in re.findall(r"\s(/\S+) \(0x", listing) if "/../" not in path}


def import_image(gateway, reference, files, env):
    """Writes the archive that `docker save` would, and imports it."""
    with tempfile.TemporaryDirectory() as folder:
        layer, archive = Path(folder, "layer.tar"), Path(folder, "image.tar")
        with tarfile.open(layer, "w", dereference=True) as tar:
            for path in sorted(files):
                tar.add(path)
        with layer.open("rb") as content:
            digest = hashlib.file_digest(content, "sha256").hexdigest()
        documents = {
            "manifest.json": [{"Config": "config.json", "RepoTags": [reference], "Layers": [layer.name]}],
            "config.json": {
                "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
                "os": "linux",
                "config": {"Env": env},
                "rootfs": {"type": "layers", "diff_ids": [f"sha256:{digest}"]},
            },
        }
        with tarfile.open(archive, "w") as tar:
            tar.add(layer, layer.name)
            for name, document in documents.items():
                member, text = tarfile.TarInfo(name), json.dumps(document).encode()
                member.size = len(text)
                tar.addfile(member, io.BytesIO(text))
        subprocess.run([gateway.executable, "images", "import", archive, "--data-dir", gateway.data_dir], check=True)
