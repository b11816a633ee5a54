"""One real gateway on Postgres, shared by every SDK's tests. Run them with `.ci/sdk`.

SANDGATE_TEST_BIN       the executable (default target/debug/sandgate)
SANDGATE_TEST_BACKEND   `local` (default), or `kubernetes`, which uses KUBECONFIG
SANDGATE_TEST_BACKEND_SETTINGS  more lines for the backend's table
SANDGATE_TEST_IMAGE     an image with bash, python3, tar and useradd (default `host`)
SANDGATE_TEST_ROCK_TS   the folder of ROCK's TypeScript SDK 1.2.1
SANDGATE_TEST_E2B_BENCH the path of e2b_bench.py
"""

import os
import secrets
from pathlib import Path

import pytest

from gateway import free_port, serve
from images import GEM_IMAGE
from installs import REPOSITORY

BACKEND = os.environ.get("SANDGATE_TEST_BACKEND", "local")
IMAGE = os.environ.get("SANDGATE_TEST_IMAGE", "host")
ADDRESS = f"127.0.0.1:{free_port()}"
CONFIG = f"""
images.base = "{IMAGE}"

[backends.{BACKEND}]
kind = "{BACKEND}"
price = {{ vcpu_hour = 36, gib_hour = 7.2 }}
{os.environ.get("SANDGATE_TEST_BACKEND_SETTINGS", "")}

[rock]
gem_image = "{GEM_IMAGE}"
"""

# Before any test imports E2B's SDK, which would otherwise call hosted E2B.
os.environ.update(E2B_API_URL=f"http://{ADDRESS}", E2B_SANDBOX_URL=f"http://{ADDRESS}", E2B_DOMAIN=ADDRESS)
os.environ["E2B_API_KEY"] = "unneeded"


def pytest_collection_modifyitems(config, items):
    if BACKEND != "local":
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("local")])
        items[:] = [item for item in items if not item.get_closest_marker("local")]


@pytest.fixture(scope="session")
def gateway():
    """Its prices come to a cent per vCPU-second and a fifth of a cent per GiB-second."""
    executable = Path(os.environ.get("SANDGATE_TEST_BIN", REPOSITORY / "target/debug/sandgate"))
    with serve(executable, CONFIG, ADDRESS) as running:
        yield running


@pytest.fixture(scope="session")
def backend():
    return BACKEND


@pytest.fixture(scope="session")
def image():
    return IMAGE


@pytest.fixture
def experiment():
    """A name that sets this test's sandboxes apart in the reports."""
    return f"experiment-{secrets.token_hex(4)}"


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"
