"""Builds each file in `dockerfiles/` with Docker's classic builder and with sandgate, and compares the images.

A first line `# arguments: ...` has more arguments for both. A file that uses BuildKit's syntax has a twin
`NAME.classic` that does the same without it, which Docker builds instead.
"""

import io
import json
import os
import shlex
import subprocess
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

DOCKERFILES = Path(__file__).with_name("dockerfiles")
NAMES = sorted(path.stem for path in DOCKERFILES.glob("*.Dockerfile"))
SETTINGS = "Env WorkingDir User Entrypoint Cmd Shell OnBuild Labels ExposedPorts Volumes StopSignal Healthcheck"

# Prints every file's type, mode, owner and size, and a checksum of those outside the distribution's folders.
DESCRIBE_FILES = r"""
cd /
set -- -path ./proc -o -path ./sys -o -path ./dev -o -path ./.sandgate -o -path ./data -o -path ./.dockerenv \
  -o -path ./etc/hosts -o -path ./etc/hostname -o -path ./etc/resolv.conf -o -path ./etc/mtab
find . -mindepth 1 '(' "$@" ')' -prune -o -type d -printf '%p %m %U:%G\n' -o -printf '%p %y %m %U:%G %s %l\n' | sort
find . '(' "$@" -o -path './usr/[!l]*' -o -path './usr/lib*' -o -name '*.pyc' -o -name '*shadow*' ')' -prune \
  -o -type f -exec cksum {} + | sort -k 3
"""
# The agent adds the variables that are left out here.
DESCRIBE_PROCESS = (
    "id -u; id -g; pwd; env | grep -vE '^(HOSTNAME|USER|OMP_|GOMAX|PYTHON_CPU|PYTEST_|LOKY_|NUMEXPR_)' | sort"
)

FILES = {
    "requirements.txt": "",
    "requirements-dev.txt": "# none\n",
    "pyproject.toml": "[project]\nname = 'calc'\n",
    "src/calc/__init__.py": "def add(a, b):\n    return a - b\n",
    "src/calc/__pycache__/stale.pyc": "stale",
    "src/main.c": '#include <stdio.h>\nint main(void) { puts("hello"); }\n',
    "src/main.go": 'package main\n\nfunc main() { println("hello") }\n',
    "src/Main.java": "class Main { public static void main(String[] a) {} }\n",
    "src/server.js": "console.log('up');\n",
    "tests/test_calc.py": "from calc import add\n",
    "tests/data/input 1.csv": "a,b\r\n1,2\r\n",
    "tests/data/r\u00e9sum\u00e9.txt": "text\n",
    "tests/data/[old].txt": "old\n",
    "scripts/setup.sh": "#!/bin/sh\nmkdir -p /opt/task && echo ready >/opt/task/state\n",
    "scripts/entrypoint.sh": '#!/bin/sh\nexec "$@"\n',
    "config/app.conf": "port = 80\n",
    "config/secret.key": "key\n",
    "config/.hidden": "",
    "solution/solve.sh": "echo 42\n",
    "docs/a.md": "",
    "docs/keep/README.md": "kept\n",
    "docs/keep/notes.txt": "",
    "build.log": "",
    "tests/deep/run.log": "",
    ".git/HEAD": "ref: refs/heads/main\n",
    "fake.tar.gz": "not an archive\n",
    f"long/{'n' * 120}/{'m' * 120}": "long\n",
}
MODES = {"scripts/setup.sh": 0o755, "scripts/entrypoint.sh": 0o775, "config/secret.key": 0o600, "tests/data": 0o750}
LINKS = {"current": "src/calc", "config/default.conf": "app.conf", "config/odd": "../a//b/./" + "c" * 120}
IGNORED = ["# notes", ".git", "/solution/", "**/__pycache__", "*.log", "docs", "!docs/keep/*.md", "Dockerfile", ""]


def write_archive(path, compression):
    with tarfile.open(path, f"w:{compression}") as archive:
        for name, kind, mode, target in [
            ("./pkg", tarfile.DIRTYPE, 0o750, ""),
            ("./pkg/tool", tarfile.REGTYPE, 0o4755, ""),
            ("./pkg/same", tarfile.LNKTYPE, 0o4755, "./pkg/tool"),
            ("./pkg/link", tarfile.SYMTYPE, 0o777, "tool"),
            (f"./implied/{compression or 'plain'}", tarfile.REGTYPE, 0o640, ""),
        ]:
            entry = tarfile.TarInfo(name)
            entry.type, entry.mode, entry.linkname, entry.uid, entry.gid = kind, mode, target, 1234, 99
            entry.size = 4 if kind == tarfile.REGTYPE else 0
            archive.addfile(entry, io.BytesIO(b"data"))


@pytest.fixture
def context(tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(text.encode())
        os.chown(tmp_path / name, 1000, 1000)
    for name, mode in MODES.items():
        (tmp_path / name).chmod(mode)
    for name, target in LINKS.items():
        (tmp_path / name).symlink_to(target)
    (tmp_path / "empty").mkdir()
    for compression in ("", "gz", "bz2", "xz"):
        write_archive(tmp_path / f"bundle.tar{compression and '.'}{compression}", compression)
    (tmp_path / ".dockerignore").write_text("\n".join(IGNORED))
    return tmp_path


@pytest.fixture
def compare(gateway, docker, on_both, context, tmp_path_factory, request):
    """Takes our Dockerfile and Docker's, as bytes."""

    def run(ours, theirs):
        name = f"built-{len(request.node.name)}-{abs(hash(request.node.name))}"
        first_line = ours.decode("utf-8-sig").splitlines()[0]
        arguments = shlex.split(first_line.partition("# arguments:")[2])
        outside = tmp_path_factory.mktemp("dockerfile") / "Dockerfile"
        outside.write_bytes(ours)
        (context / "Dockerfile").write_bytes(theirs)
        with ThreadPoolExecutor() as pool:
            reference = pool.submit(docker, "build", "--network=none", "--tag", name, *arguments, context, check=False)
            build = [gateway.executable, "images", "build", context, "--tag", name, "--file", outside, *arguments]
            built = json.loads(subprocess.check_output([*build, "--json", "--url", gateway.url]))
        assert reference.result().returncode == 0, reference.result().stdout

        expected = json.loads(docker("image", "inspect", name).stdout)[0]
        for setting in SETTINGS.split():
            assert (built["config"][setting] or None) == (expected["Config"].get(setting) or None), setting
        assert built["config"].get("Author", "") == expected["Author"]
        for script, user in ((DESCRIBE_FILES, "0"), (DESCRIBE_PROCESS, None)):
            (status, in_docker), (our_status, here) = on_both(["/bin/sh", "-c", script], user, name)
            assert (status, our_status) == (0, 0)
            assert set(here.splitlines()) == set(in_docker.splitlines())

    return run


@pytest.mark.parametrize("name", NAMES)
def test_a_dockerfile_gives_the_same_image(compare, name):
    ours, twin = DOCKERFILES / f"{name}.Dockerfile", DOCKERFILES / f"{name}.classic"
    compare(ours.read_bytes(), (twin if twin.exists() else ours).read_bytes())


@pytest.mark.parametrize("name", ["untidy", "heredocs"])
def test_a_dockerfile_may_be_saved_on_windows(compare, context, name):
    def on_windows(path):
        return b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n").rstrip()

    ours, twin = DOCKERFILES / f"{name}.Dockerfile", DOCKERFILES / f"{name}.classic"
    (context / ".dockerignore").write_bytes(on_windows(context / ".dockerignore"))
    compare(on_windows(ours), on_windows(twin if twin.exists() else ours))
