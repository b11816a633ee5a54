"""A fault of the cluster is never taken for a command's result, and an outage never for a loss."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from client import RefusedError
from cluster import api_server_is_ready, eventually, tool


def begin(sandbox, command):
    """Returns once the command runs, with the future of its output."""
    future = ThreadPoolExecutor().submit(sandbox.sh, f"touch /tmp/begun; {command}")
    sandbox.sh("until [ -e /tmp/begun ]; do sleep 0.1; done")
    return future


def test_a_pod_deleted_during_a_command_is_a_lost_backend(connect, namespace, resource):
    sandbox = connect(resource=resource).start()
    command = begin(sandbox, "sleep 100")
    namespace.delete(f"pods/{namespace.pod()['metadata']['name']}")

    with pytest.raises(RefusedError) as refusal:
        command.result()
    assert refusal.value.code == "backend_lost"
    assert sandbox.get()["end_reason"] == "backend_lost"
    eventually(lambda: not namespace.list("pods"))


def test_an_evicted_pod_says_so(connect, namespace):
    sandbox = connect().start()
    name = namespace.pod()["metadata"]["name"]
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
    namespace.create(f"pods/{name}/eviction", eviction)
    assert eventually(lambda: sandbox.get()["end_reason"]) == "evicted"


def test_a_pod_that_runs_out_of_memory_says_so(connect):
    sandbox = connect().start("busybox:1", memory="48Mi")
    # Killing a command frees none of the files in memory, so the kernel comes to the agent.
    with pytest.raises(RefusedError) as refusal:
        sandbox.sh("echo 1000 >/proc/1/oom_score_adj; while :; do dd if=/dev/zero bs=4k >>/dev/shm/full; done")
    assert refusal.value.code == "out_of_memory"
    assert sandbox.get()["end_reason"] == "out_of_memory"


@pytest.mark.alone
def test_a_command_outlives_the_api_server(connect, namespace):
    sandboxes = [connect(resource=resource).start() for resource in ("pod", "sandbox")]
    pods = {pod["metadata"]["uid"] for pod in namespace.list("pods")}
    commands = [begin(sandbox, "echo ran >>/tmp/runs; sleep 5; cat /tmp/runs") for sandbox in sandboxes]

    tool("hold", "kube-apiserver")
    try:
        for command in commands:
            with pytest.raises(TimeoutError):
                command.result(timeout=3)
        assert [sandbox.get()["state"] for sandbox in sandboxes] == ["running", "running"]
    finally:
        tool("release", "kube-apiserver")
        eventually(api_server_is_ready)

    for sandbox, command in zip(sandboxes, commands, strict=True):
        assert command.result() == "ran"
        assert sandbox.sh("cat /tmp/runs") == "ran"
        assert sandbox.get()["state"] == "running"
    assert {pod["metadata"]["uid"] for pod in namespace.list("pods")} == pods
    assert sandboxes[0].client.start().sh("echo watched again") == "watched again"
