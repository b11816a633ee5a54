"""`commit` pushes a sandbox to a real registry, from which the next one starts."""

import json
import subprocess

import pytest
from rock.actions import Command, CommitPhase
from rock.sdk.sandbox.client import Sandbox
from rock.sdk.sandbox.config import SandboxConfig

from gateway import await_url, free_port
from images import SHELL_IMAGE, import_shell_image

pytestmark = [pytest.mark.anyio, pytest.mark.local]
USER, PASSWORD = "pusher", "registry-password"
PASSWORD_BCRYPT = "$2y$04$as4lKQHbpIMzJNevsW1cD.T/4tRDffyzf4MHTGtqK8PND5dG85Nm."


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    folder, address = tmp_path_factory.mktemp("registry"), f"127.0.0.1:{free_port()}"
    (folder / "users").write_text(f"{USER}:{PASSWORD_BCRYPT}\n")
    config = {
        "version": 0.1,
        "log": {"level": "error", "accesslog": {"disabled": True}},
        "storage": {"filesystem": {"rootdirectory": str(folder / "data")}},
        "http": {"addr": address},
        "auth": {"htpasswd": {"realm": "test", "path": str(folder / "users")}},
    }
    (folder / "config.yml").write_text(json.dumps(config))
    with subprocess.Popen(["docker-registry", "serve", folder / "config.yml"]) as server:
        try:
            await_url(f"http://{address}/", server)
            yield address
        finally:
            server.terminate()


@pytest.fixture
async def prepared(gateway):
    import_shell_image(gateway)
    sandbox = Sandbox(SandboxConfig(base_url=gateway.url, image=SHELL_IMAGE))
    await sandbox.start()
    assert (await sandbox.execute(Command(command="echo prepared > /state; rm /bin/rm"))).exit_code == 0
    yield sandbox
    await sandbox.stop()


async def test_a_committed_image_starts_with_the_changes(prepared, gateway, registry):
    tag = f"{registry}/team/prepared:1"
    committed = await prepared.commit(tag, USER, PASSWORD)
    assert (committed.phase, committed.image_tag) == (CommitPhase.SUCCEEDED, tag), committed.error_message
    assert await prepared.get_commit_status() == committed

    copy = Sandbox(SandboxConfig(base_url=gateway.url, image=tag, registry_username=USER, registry_password=PASSWORD))
    await copy.start()
    seen = await copy.execute(Command(command="cat /state; test -e /bin/rm || echo no rm"))
    await copy.stop()
    assert seen.stdout == "prepared\nno rm\n"


async def test_a_wrong_password_fails_the_commit_and_spares_the_sandbox(prepared, registry):
    committed = await prepared.commit(f"{registry}/team/prepared:2", USER, "wrong")

    assert committed.phase == CommitPhase.FAILED
    assert registry in committed.error_message
    assert await prepared.get_commit_status() == committed
    assert (await prepared.execute(Command(command=["cat", "/state"]))).stdout == "prepared\n"
