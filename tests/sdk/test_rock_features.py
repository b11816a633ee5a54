"""The rest of ROCK's Python SDK 1.11.0, and the TypeScript SDK's EnvHub client."""

import asyncio
import subprocess
from pathlib import Path

import pytest
from rock import BadRequestRockError
from rock.actions import BashAction, CloseSessionRequest, Command, CreateBashSessionRequest, ReadFileRequest
from rock.sdk.envhub.client import EnvHubClient, EnvHubError
from rock.sdk.envhub.schema import EnvHubClientConfig
from rock.sdk.sandbox.client import Sandbox, SandboxGroup
from rock.sdk.sandbox.config import SandboxConfig, SandboxGroupConfig

from installs import rock_typescript

pytestmark = pytest.mark.anyio


@pytest.fixture
def settings(gateway, image, experiment):
    return {"base_url": gateway.url, "image": image, "cpus": 0.5, "memory": "512m", "experiment_id": experiment}


@pytest.fixture
async def sandbox(settings):
    sandbox = Sandbox(SandboxConfig(**settings))
    await sandbox.start()
    yield sandbox
    await sandbox.stop()


async def test_upload_dir_replaces_a_folder(sandbox, tmp_path):
    (tmp_path / "src").mkdir()
    (tmp_path / "src/run.sh").write_text("#!/bin/sh\necho ran\n")
    (tmp_path / "src/run.sh").chmod(0o755)
    await sandbox.write_file_by_path("stale", "/work/old.txt")

    uploaded = await sandbox.fs.upload_dir(tmp_path, "/work")

    assert uploaded.exit_code == 0, uploaded.failure_reason
    assert (await sandbox.arun("ls /work; /work/src/run.sh")).output == "src\nran"


async def test_a_remote_user_gets_a_session_of_its_own(sandbox):
    assert not await sandbox.remote_user.is_user_exist("grader")
    assert await sandbox.remote_user.create_remote_user("grader")
    await sandbox.create_session(CreateBashSessionRequest(session="grading", remote_user="grader"))

    assert (await sandbox.arun("whoami; echo $HOME", session="grading")).output == "grader\n/home/grader"
    with pytest.raises(Exception, match="Permission denied"):
        await sandbox.arun("touch /etc/forged", session="grading")

    await sandbox.close_session(CloseSessionRequest(session="grading"))
    with pytest.raises(Exception, match="grading"):
        await sandbox.arun("true", session="grading")


async def test_attach_reaches_a_sandbox_that_another_client_started(sandbox, gateway, image, experiment):
    await sandbox.write_file_by_path("shared", "/tmp/note")

    attached = Sandbox(SandboxConfig(base_url=gateway.url))
    await attached.attach(sandbox.sandbox_id)

    config = attached.config
    assert (config.image, config.cpus, config.memory, config.experiment_id) == (image, 0.5, "0.50g", experiment)
    assert (await attached.read_file(ReadFileRequest(path="/tmp/note"))).content == "shared"


async def test_a_group_starts_separate_sandboxes_and_stops_them_all(settings, gateway, experiment):
    group = SandboxGroup(SandboxGroupConfig(**settings, size=3, start_concurrency=3))
    await group.start()
    await asyncio.gather(*(sandbox.arun(f"echo {n} >> /tmp/mine") for n, sandbox in enumerate(group.sandbox_list)))
    assert [(await sandbox.arun("cat /tmp/mine")).output for sandbox in group.sandbox_list] == ["0", "1", "2"]

    await group.stop()

    states = gateway.sql("SELECT state FROM sandboxes WHERE experiment = :'name'", name=experiment)
    assert states == [{"state": "stopped"}] * 3


@pytest.mark.local
async def test_a_kept_sandbox_restarts_with_its_files_until_it_is_deleted(settings, gateway):
    sandbox = Sandbox(SandboxConfig(**settings, auto_delete_seconds=300))
    await sandbox.start()
    await sandbox.write_file_by_path("kept", "/work/state")
    with pytest.raises(BadRequestRockError, match="running"):
        await sandbox.delete()

    await sandbox.stop()
    assert (await sandbox.get_status(include_all_states=True)).state == "stopped"
    await sandbox.restart()
    assert (await sandbox.arun("cat /work/state")).output == "kept"

    await sandbox.stop()
    await sandbox.delete()
    assert (await sandbox.get_status(include_all_states=True)).state == "deleted"
    with pytest.raises(BadRequestRockError):
        await sandbox.restart()
    billed = "SELECT ended_at IS NOT NULL AS closed FROM cost_intervals WHERE sandbox_id = :'id'"
    assert gateway.sql(billed, id=sandbox.sandbox_id) == [{"closed": True}] * 2


async def test_a_timeout_is_a_failure_with_the_output_so_far_and_is_recorded_as_one(sandbox, gateway):
    result = await sandbox.execute(Command(command="echo begun; sleep 30", timeout=1))
    assert (result.exit_code, result.stdout) == (-1, "begun\n")
    assert "timeout" in result.stderr

    with pytest.raises(Exception, match=r"timeout.*step1"):
        await sandbox._run_in_session(BashAction(command="echo step$((0+1)); sleep 30", timeout=1))

    await sandbox.stop()
    timeouts = [call["operation"] for call in gateway.calls(sandbox.sandbox_id) if call["outcome"] == "timeout"]
    assert timeouts == ["execute", "run_in_session"]


@pytest.mark.local
async def test_running_out_of_memory_is_told_apart_from_failing(sandbox):
    greedy = "dd if=/dev/zero of=/dev/null count=1 bs=1G"
    result = await sandbox.execute(Command(command=greedy.split()))
    assert result.exit_code == -9
    assert "out of memory" in result.stderr

    with pytest.raises(Exception, match="'message': 'out_of_memory'"):
        await sandbox.arun(greedy)
    with pytest.raises(Exception, match="'message': 'command_failed'"):
        await sandbox.arun("(exit 137)")


async def test_failed_file_calls_are_noticed(sandbox):
    assert not (await sandbox.write_file_by_path("text", "/tmp")).success
    assert not (await sandbox.upload_by_path(__file__, "/etc/passwd/below")).success
    with pytest.raises(Exception, match="404"):
        await sandbox.read_file(ReadFileRequest(path="/no/such/file"))


@pytest.mark.parametrize(
    ("wrong", "named"),
    [({"memory": "lots"}, "memory"), ({"cluster": "elsewhere"}, "elsewhere"), ({"image_os": "windows"}, "image_os")],
)
async def test_a_bad_setting_is_a_typed_error_and_leaves_no_sandbox(settings, gateway, experiment, wrong, named):
    with pytest.raises(BadRequestRockError, match=named):
        await Sandbox(SandboxConfig(**settings | wrong)).start()
    assert gateway.sql("SELECT id FROM sandboxes WHERE experiment = :'name'", name=experiment) == []


async def test_envhub_from_python(gateway, experiment):
    hub = EnvHubClient(EnvHubClientConfig(base_url=gateway.url))
    first = await hub.register("swe", "swe:1", owner=experiment, tags=["code"], extra_spec={"max_turns": 30})
    await hub.register("maths", "maths:1", owner=experiment, tags=["proof"])
    second = await hub.register("swe", "swe:2", owner=experiment, tags=["code"], extra_spec={"max_turns": 50})

    assert (second.image, second.extra_spec, second.create_at) == ("swe:2", {"max_turns": 50}, first.create_at)
    assert await hub.get_env("swe") == second
    assert [env.env_name for env in await hub.list_envs(owner=experiment)] == ["maths", "swe"]
    assert await hub.list_envs(owner=experiment, tags=["code", "other"]) == [second]

    assert await hub.delete_env("swe") is True
    assert await hub.delete_env("swe") is False
    with pytest.raises(EnvHubError, match="404"):
        await hub.get_env("swe")
    assert (await hub.health_check())["status"] == "ok"


def test_envhub_from_typescript(gateway, experiment):
    script = Path(__file__).with_name("rock_jobs") / "envhub.mjs"
    subprocess.run(["node", script, rock_typescript(), gateway.url, experiment], check=True, timeout=60)
