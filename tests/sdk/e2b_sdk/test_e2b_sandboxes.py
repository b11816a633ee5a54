"""Starting, finding, timing out, pausing and copying sandboxes."""

from datetime import UTC, datetime, timedelta

import httpx
import pytest
from e2b import (
    AsyncSandbox,
    Sandbox,
    SandboxException,
    SandboxNotFoundException,
    SandboxNotRunningException,
    SandboxQuery,
    SandboxState,
)


def record(gateway, sandbox):
    return gateway.api("GET", f"/v1/sandboxes/{sandbox.sandbox_id}")


def seconds_left(sandbox):
    return (sandbox.get_info().end_at - datetime.now(UTC)).total_seconds()


def pages(paginator):
    while paginator.has_next:
        yield paginator.next_items()


def test_a_sandbox_is_described_metered_and_killed(gateway, backend, create, experiment, eventually):
    sandbox = create(metadata={"run": "a"}, cpu_count=2, memory_mb=256, headers={"X-Experiment-Id": experiment})
    info = sandbox.get_info()
    assert (info.template_id, info.state, info.metadata) == ("base", SandboxState.RUNNING, {"run": "a"})
    assert (info.cpu_count, info.memory_mb) == (2, 256)
    assert 270 < seconds_left(sandbox) <= 301
    assert sandbox.is_running()
    sandbox.files.write("a", "1")
    assert sandbox.commands.run("cat a").stdout == "1"

    assert sandbox.kill() is True
    assert sandbox.kill() is False
    assert not sandbox.is_running()
    for call in (sandbox.get_info, sandbox.connect, lambda: sandbox.set_timeout(5)):
        with pytest.raises(SandboxNotFoundException):
            call()
    for call in (
        lambda: sandbox.commands.run("true"),
        lambda: sandbox.files.read("a"),
        lambda: sandbox.files.list("/"),
    ):
        with pytest.raises(SandboxNotRunningException):
            call()

    ended = record(gateway, sandbox)
    assert (ended["end_reason"], ended["experiment"], ended["backend"]) == ("requested", experiment, backend)
    assert ended["cost_usd"] == pytest.approx(ended["billed_s"] * (2 * 0.01 + 0.25 * 0.002))
    calls = [{"operation": name} for name in ("start", "write_file", "start_process", "stop")]
    query = "SELECT operation FROM operations WHERE sandbox_id = :'id'"
    eventually(lambda: all(call in gateway.sql(query, id=sandbox.sandbox_id) for call in calls))


@pytest.mark.anyio
async def test_the_async_sdk_runs_a_sandboxs_whole_life(experiment):
    sandbox = await AsyncSandbox.create(metadata={"run": experiment}, timeout=60)
    await sandbox.set_timeout(600)
    again = await AsyncSandbox.connect(sandbox.sandbox_id)
    assert (await again.commands.run("echo hi")).stdout == "hi\n"
    [listed] = await AsyncSandbox.list(SandboxQuery(metadata={"run": experiment})).next_items()
    assert listed.end_at == (await sandbox.get_info()).end_at > datetime.now(UTC) + timedelta(seconds=500)
    assert len(await sandbox.get_metrics()) == 1
    assert await sandbox.kill()
    assert not await again.is_running()


def test_older_sdks_routes_work(gateway):
    with httpx.Client(base_url=gateway.url) as client:
        made = client.post("/sandboxes", json={"templateID": "base", "timeout": 30, "secure": True}).json()
        path = f"/sandboxes/{made['sandboxID']}"
        assert client.post(f"{path}/connect", json={"timeout": 60}).json() == made
        assert client.post(f"{path}/refreshes", json={"duration": 900}).status_code == 204
        assert client.post(f"{path}/refreshes", json={"duration": 20}).status_code == 204
        end = datetime.fromisoformat(client.get(path).json()["endAt"])
        assert end > datetime.now(UTC) + timedelta(seconds=800)
        assert client.delete(path).status_code == 204


def test_an_idempotency_key_gives_one_sandbox(create, experiment):
    assert create(idempotency_key=experiment).sandbox_id == create(idempotency_key=experiment).sandbox_id
    with pytest.raises(SandboxException, match=r"409.*different start"):
        create(idempotency_key=experiment, timeout=77)


def test_lists_are_filtered_ordered_and_paged(create, experiment):
    metadata = {"run": experiment, "k a": "v&1=%20+é/"}
    first, second, third = (create(metadata=metadata).sandbox_id for _ in range(3))
    create(metadata={"run": experiment})

    def listed(limit=None, order=None, **query):
        paginator = Sandbox.list(SandboxQuery(metadata=metadata, **query), limit=limit, order=order)
        return [[found.sandbox_id for found in page] for page in pages(paginator)]

    assert listed(limit=2) == [[third, second], [first]]
    assert listed(limit=2, order="asc") == [[first, second], [third]]
    assert listed(template="base", started_after=Sandbox.get_info(second).started_at) == [[third, second]]
    assert listed(template="other") == listed(state=[SandboxState.PAUSED]) == [[]]
    Sandbox.kill(second)
    assert listed() == [[third, first]]


def test_the_timeout_ends_even_a_busy_sandbox(gateway, create):
    sandbox = create(timeout=600)
    command = sandbox.commands.run("sleep 600", background=True)
    sandbox.set_timeout(1)
    with pytest.raises(SandboxNotRunningException):
        command.wait()
    assert record(gateway, sandbox)["end_reason"] == "lifetime"


def test_a_longer_timeout_outlasts_the_first(create, eventually):
    extended = create(timeout=4)
    extended.set_timeout(600)
    left_alone = create(timeout=4)
    eventually(lambda: not left_alone.is_running())
    assert extended.commands.run("echo alive").stdout == "alive\n"
    extended.connect(timeout=5)
    assert seconds_left(extended) > 500


@pytest.mark.local
def test_a_pause_keeps_processes_and_tokens(create):
    sandbox = create()
    pid = sandbox.commands.run("sleep 600", background=True, timeout=0).pid
    assert sandbox.pause() is True
    assert sandbox.pause() is False
    assert sandbox.get_info().state == SandboxState.PAUSED
    assert not sandbox.is_running()
    assert sandbox.get_metrics() == []
    with pytest.raises(SandboxNotRunningException):
        sandbox.commands.run("true")
    with pytest.raises(SandboxNotFoundException):
        sandbox.set_timeout(60)

    Sandbox.connect(sandbox.sandbox_id, timeout=100)
    assert [process.pid for process in sandbox.commands.list()] == [pid]
    assert 70 < seconds_left(sandbox) <= 101


@pytest.mark.local
def test_the_timeout_can_pause_and_a_call_resume(create, eventually):
    sandbox = create(lifecycle={"on_timeout": "pause", "auto_resume": True})
    sandbox.files.write("kept", "yes")
    sandbox.set_timeout(1)
    eventually(lambda: sandbox.get_info().state == SandboxState.PAUSED)
    assert sandbox.commands.run("cat kept").stdout == "yes"
    assert seconds_left(sandbox) > 200


@pytest.mark.local
def test_a_paused_sandbox_is_kept_as_long_as_asked(create):
    sandbox = create()
    sandbox.pause()
    sandbox.set_paused_retention(3600)
    info = sandbox.get_info()
    assert info.paused_expires_at - info.end_at == timedelta(hours=1)


@pytest.mark.local
def test_snapshots_are_named_listed_restored_and_deleted(create, experiment):
    source = create(envs={"A": "1"})
    source.files.write("state", "old")
    source.create_snapshot(name=experiment)
    source.files.write("state", "saved")
    named, unnamed = source.create_snapshot(name=experiment), source.create_snapshot()
    source.files.write("state", "later")

    assert named.snapshot_id == f"{experiment}:default"
    assert list(pages(source.list_snapshots(limit=1))) == [[unnamed], [named]]
    for name in (experiment, unnamed.snapshot_id):
        copy = create(name)
        assert copy.commands.run("echo $A $(cat state)").stdout == "1 saved\n"

    assert [Sandbox.delete_snapshot(each.snapshot_id) for each in (named, unnamed, named)] == [True, True, False]
    assert copy.files.read("state") == "saved"
    assert source.list_snapshots().next_items() == []
    with pytest.raises(SandboxException, match="404"):
        create(experiment)


@pytest.mark.local
@pytest.mark.anyio
async def test_forks_share_their_past_and_nothing_else(create):
    source = await AsyncSandbox.connect(create(metadata={"run": "fork"}).sandbox_id)
    await source.files.write("state", "shared")
    one, other = await source.fork(count=2, timeout=60)
    await one.files.write("state", "changed")
    assert [await each.files.read("state") for each in (source, one, other)] == ["shared", "changed", "shared"]
    assert (await other.get_info()).metadata == {"run": "fork"}
    assert [await one.kill(), await other.kill()] == [True, True]


def test_metrics_show_the_present(sandbox):
    [sample] = sandbox.get_metrics()
    assert 0 < sample.mem_used < sample.mem_total == sandbox.get_info().memory_mb << 20
    assert 0 < sample.disk_used <= sample.disk_total
    assert sandbox.get_metrics(end=datetime.now(UTC) - timedelta(hours=1)) == []


@pytest.mark.local
@pytest.mark.parametrize("options", [{"allow_internet_access": False}, {"network": {"deny_out": ["0.0.0.0/0"]}}])
def test_a_sandbox_can_be_cut_off(gateway, create, options):
    assert record(gateway, create(**options))["network"] is False


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"template": "mistyped"}, "404: template `mistyped` not found"),
        ({"timeout": 0}, "400: timeout"),
        ({"memory_mb": 1}, "400: memory"),
        ({"network": {"deny_out": ["10.0.0.0/8"]}}, "400.*network.denyOut"),
        ({"network": {"allow_out": ["10.0.0.1"], "deny_out": ["0.0.0.0/0"]}}, "400.*network.allowOut"),
        ({"volume_mounts": {"/data": "volume"}}, "400.*volumeMounts"),
    ],
)
def test_a_start_that_cannot_be_honoured_is_refused(create, options, cause):
    with pytest.raises(SandboxException, match=cause):
        create(**options)


def test_a_route_that_is_not_served_says_so(sandbox):
    with pytest.raises(SandboxException, match=r"501.*does not support PUT /sandboxes/\w+/network"):
        sandbox.update_network({"deny_out": ["0.0.0.0/0"]})
