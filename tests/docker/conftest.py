"""A real Docker and a real gateway that hold the same image. Run the tests with `.ci/docker`.

SANDGATE_TEST_BIN       the executable (default target/debug/sandgate)
"""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from gateway import serve

REPOSITORY = Path(__file__).parents[2]
IMAGE = "debian-test:12"
TIMEOUT_S = 300


def docker(*arguments, check=True):
    argv = ["docker", "--host", os.environ["REFERENCE_DOCKER_HOST"], *arguments]
    options = {"env": os.environ | {"DOCKER_BUILDKIT": "0"}, "timeout": TIMEOUT_S, "check": check}
    return subprocess.run(argv, stdout=subprocess.PIPE, errors="backslashreplace", **options)


def in_container(image, argv, user):
    size = ["--cpus=1", "--memory=512m", "--memory-swap=512m"]
    container = docker(
        "run", "--detach", "--network=none", *size, "--entrypoint=/bin/sleep", image, "inf"
    ).stdout.strip()
    try:
        result = docker("exec", *([f"--user={user}"] if user else []), container, *argv, check=False)
        return result.returncode, result.stdout
    finally:
        docker("rm", "--force", "--volumes", container)


def in_sandbox(gateway, image, argv, user):
    start = {"image": image, "cpus": 1, "memory": "512M", "network": False}
    path = f"/v1/sandboxes/{gateway.api('POST', '/v1/sandboxes', start)['id']}"
    try:
        result = gateway.api("POST", f"{path}/exec", {"command": argv, "user": user, "timeout_s": TIMEOUT_S - 10})
        return result["exit_code"], result["stdout"]
    finally:
        gateway.api("DELETE", path)


@pytest.fixture(scope="session")
def gateway():
    archive = subprocess.check_output([REPOSITORY / "tools/debian-image"], text=True).strip()
    executable = Path(os.environ.get("SANDGATE_TEST_BIN", REPOSITORY / "target/debug/sandgate"))
    with serve(executable) as gateway, ThreadPoolExecutor() as pool:
        loading = pool.submit(docker, "load", "--input", archive)
        subprocess.check_output([executable, "images", "import", archive, "--data-dir", gateway.data_dir])
        loading.result()
        yield gateway


@pytest.fixture(scope="session")
def on_both(gateway):
    """Runs a command in a new container and in a new sandbox, and gives the exit code and output of each."""
    with ThreadPoolExecutor() as pool:

        def run(argv, user, image=IMAGE):
            theirs = pool.submit(in_container, image, argv, user)
            ours = in_sandbox(gateway, image, argv, user)
            return theirs.result(), ours

        yield run


@pytest.fixture(name="docker", scope="session")
def docker_command():
    return docker
