"""Container images put together from this machine's programs, so that the tests need no public registry."""

import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from image_archive import with_libraries, write_archive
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


def import_image(gateway, reference, files, env):
    with tempfile.NamedTemporaryFile(suffix=".tar") as archive:
        write_archive(Path(archive.name), reference, files, env)
        argv = [gateway.executable, "images", "import", archive.name, "--data-dir", gateway.data_dir]
        subprocess.check_output(argv)
