"""Fixtures for E2B's official SDKs. The `conftest.py` above points them at the tests' own gateway."""

import time

import pytest
from e2b import AsyncSandbox, Sandbox

PATIENCE_S = 30


@pytest.fixture(autouse=True)
def _running(gateway):
    """No test here runs without it."""


@pytest.fixture
def create():
    """`Sandbox.create`, for sandboxes that are killed after the test."""
    made = []

    def create(*args, **options):
        made.append(Sandbox.create(*args, **options))
        return made[-1]

    yield create
    for sandbox in made:
        sandbox.kill()


@pytest.fixture(scope="module")
def sandbox(gateway):
    with Sandbox.create(envs={"FROM_CREATE": "1"}) as sandbox:
        yield sandbox


@pytest.fixture
async def async_sandbox(sandbox):
    return await AsyncSandbox.connect(sandbox.sandbox_id)


@pytest.fixture
def eventually():
    """Polls until `probe` gives something true, and returns that."""

    def eventually(probe):
        deadline = time.monotonic() + PATIENCE_S
        while not (result := probe()):
            assert time.monotonic() < deadline, "it never came true"
            time.sleep(0.05)
        return result

    return eventually
