"""Starts on gVisor, whose kernel does not shield PID 1 from signals."""

import os
from concurrent.futures import ThreadPoolExecutor

from cluster import GATEWAY_IMAGE

GVISOR = 'template.spec.runtimeClassName = "gvisor"\n'


def test_every_start_on_gvisor_succeeds(connect, namespace):
    client, count = connect(GVISOR), int(os.environ.get("SANDGATE_TEST_STARTS", "4"))

    def start_and_stop(number):
        sandbox = client.start(["python:3.11", "busybox:1"][number % 2])
        assert "gVisor" in sandbox.sh("dmesg")
        sandbox.stop()

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(start_and_stop, range(count)))
    # The gateway may retry a start whose pod has died, which would hide the failure.
    events = namespace.list("events")
    assert len({it["involvedObject"]["uid"] for it in events if it["reason"] == "Scheduled"}) <= count


def test_common_signals_to_pid_1_do_not_end_the_sandbox(connect):
    sandbox = connect(GVISOR).start()
    sandbox.sh("for name in HUP INT QUIT TERM USR1 USR2 WINCH; do kill -$name 1; done; sleep 0.2")
    assert sandbox.sh("echo alive") == "alive"


def test_an_image_without_a_shell_gets_the_agent_image_on_gvisor(connect):
    sandbox = connect(f'{GVISOR}agent_image = "{GATEWAY_IMAGE}"').start(GATEWAY_IMAGE)
    assert "sandgate:x:65532" in sandbox.client.http.get(f"{sandbox.path}/files?path=/etc/passwd").text
