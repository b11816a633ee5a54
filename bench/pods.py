"""The Kubernetes backend beside the usual way, which is a plain pod and one exec per command. See `bench/run-pods`."""

import secrets
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

from kubernetes import client, config, stream, watch

import sweep
from contenders import MIB, RANDOM_MIB, Client, keyed_gateway
from gateway import Gateway
from measure import HEADER, Row, elapsed_ms, medians, status_mib
from registry import registry
from suites.fork import longest_stop

IMAGE = "python:3.11"
NAMESPACE = "default"
STARTS = 9
AT_ONCE = 100
COPIES = 8
UPLOAD_MIB = 200
# Only a start of this size takes from the pool.
POOLED_MEMORY = "3Gi"
# With these requests the crowd fits on one node of two cores.
BACKEND = """
[backends.cluster]
kind = "kubernetes"
# The test cluster enforces none, so the check would recur during the measurements.
network_policy = false
requests = { cpu = 0.01, memory = 0.01 }
"""
CONFIG = f"""
images.base = "{IMAGE}"
{BACKEND}
[[pools]]
backend = "cluster"
image = "{IMAGE}"
size = 2
memory = "{POOLED_MEMORY}"
"""


class PlainPod:
    def __init__(self) -> None:
        self.api, self.name = client.CoreV1Api(), f"plain-{secrets.token_hex(4)}"
        container = {"name": "main", "image": IMAGE, "command": ["sleep", "infinity"]}
        spec = {"containers": [container], "terminationGracePeriodSeconds": 0}
        self.api.create_namespaced_pod(NAMESPACE, {"metadata": {"name": self.name}, "spec": spec})
        events = watch.Watch().stream(
            self.api.list_namespaced_pod, NAMESPACE, field_selector=f"metadata.name={self.name}"
        )
        next(event for event in events if event["object"].status.phase == "Running")

    def echo(self) -> None:
        run = self.api.connect_get_namespaced_pod_exec
        output = stream.stream(run, self.name, NAMESPACE, command=["echo", "hi"], stdout=True, stderr=True)
        if output != "hi\n":
            raise RuntimeError(f"the exec gave {output!r}")

    def upload_rate(self) -> float:
        """Through one exec stream, with a client in Go."""
        argv = ["kubectl", "exec", "--stdin", self.name, "--", "sh", "-c", "cat >/tmp/large; wc -c </tmp/large"]
        content, began = RANDOM_MIB * UPLOAD_MIB, time.perf_counter()
        if int(subprocess.check_output(argv, input=content)) != len(content):
            raise RuntimeError("the exec stream lost bytes")
        return len(content) / 1e6 / (time.perf_counter() - began)

    def delete(self) -> None:
        self.api.delete_namespaced_pod(self.name, NAMESPACE)


def start(gateway: Gateway, **wishes: object) -> Client:
    started = gateway.api("POST", "/v1/sandboxes", {"image": IMAGE} | wishes)
    return replace(Client.of(gateway), sandbox_id=started["id"])


def commands(gateway: Gateway) -> Iterator[Row]:
    sandbox, pod = start(gateway), PlainPod()
    samplers = {"sandgate": lambda: elapsed_ms(sandbox.echo), "an exec per command": lambda: elapsed_ms(pod.echo)}
    yield Row("`execute` of `echo hi`", "ms", medians(samplers, seconds=5))

    def upload_rate() -> float:
        elapsed = elapsed_ms(lambda: sandbox.upload("/tmp/large", mib=UPLOAD_MIB))
        sandbox.check_and_remove("/tmp/large", mib=UPLOAD_MIB)
        return UPLOAD_MIB * MIB / 1000 / elapsed

    rates = medians({"sandgate": upload_rate, "`kubectl exec`": pod.upload_rate})
    yield Row("Upload", "MB/s", rates, more_is_better=True)
    sandbox.call("/stop")
    pod.delete()


def starts(gateway: Gateway) -> Iterator[Row]:
    def first_command_ms(make: Callable[[], Client | PlainPod], turn: int) -> float:
        # The kubelet looks at its containers once a second, so the starts are spread over that second.
        time.sleep(1 + turn / STARTS)
        began = time.perf_counter()
        (machine := make()).echo()
        elapsed = (time.perf_counter() - began) * 1000
        machine.delete() if isinstance(machine, PlainPod) else machine.call("/stop")
        return elapsed

    makers = partial(start, gateway), partial(start, gateway, memory=POOLED_MEMORY), PlainPod
    turns = [[first_command_ms(make, turn) for make in makers] for turn in range(STARTS)]
    cold, pooled, plain = map(statistics.median, zip(*turns, strict=True))
    yield Row("Start to first command", "ms", {"sandgate": cold, "a plain pod": plain})
    yield Row("The same, from a pool", "ms", {"sandgate": pooled, "a plain pod": plain})


def crowd(gateway: Gateway) -> Iterator[Row]:
    with ThreadPoolExecutor(AT_ONCE) as pool:
        began = time.perf_counter()
        sandboxes = list(pool.map(start, [gateway] * AT_ONCE))
        list(pool.map(Client.echo, sandboxes))
        yield Row(f"{AT_ONCE} starts at once, until all have answered", "s", {"sandgate": time.perf_counter() - began})

        each = statistics.median(elapsed_ms(sandbox.echo) for sandbox in sandboxes * 5)
        yield Row(f"`execute` with {AT_ONCE} running", "ms", {"sandgate": each})
        status = Path(f"/proc/{gateway.process.pid}/status").read_text()
        yield Row(f"Memory, gateway with {AT_ONCE} running", "MiB", {"sandgate": status_mib(status, "VmRSS")})
        list(pool.map(lambda sandbox: sandbox.call("/stop"), sandboxes))


def forks(_: Gateway) -> Iterator[Row]:
    """On a gateway of its own, which has a storage registry. The node pulls the image from there too."""
    with (
        registry() as host,
        keyed_gateway(Path(sys.argv[1]), f'storage.registry = "{host}/store"\n{BACKEND}') as gateway,
    ):
        image = f"{host}/{IMAGE}"
        push = ["ctr", "images", "push", "--plain-http", image, f"docker.io/library/{IMAGE}"]
        subprocess.run(push, check=True, capture_output=True)

        def answered_ms(path: str, body: object) -> float:
            began = time.perf_counter()
            started = gateway.api("POST", path, body)["sandboxes"]
            copies = [replace(Client.of(gateway), sandbox_id=sandbox["id"]) for sandbox in started]
            for copy in copies:
                copy.echo()
            elapsed = (time.perf_counter() - began) * 1000
            for copy in copies:
                copy.call("/stop")
            # The kubelet removes the pods in the background.
            time.sleep(4)
            return elapsed

        def fork_ms() -> float:
            # New files each time, since the node would have the last round's layer.
            original.shell("head -c 100000000 /dev/urandom | split -b 1000000 - /tmp/state-")
            return answered_ms(f"/v1/sandboxes/{original.sandbox_id}/fork", {"count": COPIES})

        original = start(gateway, image=image)
        group = partial(answered_ms, "/v1/sandbox-groups", {"count": COPIES, "sandbox": {"image": image}})
        figures = medians({"sandgate": fork_ms, f"starting {COPIES} pods": group})
        yield Row(f"Fork into {COPIES}, with 100 MB of changes", "ms", figures)
        yield longest_stop(gateway, start(gateway, image=image))


def routes(gateway: Gateway) -> Iterator[Row]:
    return sweep.run(gateway, IMAGE)


def main() -> None:
    suites = {suite.__name__: suite for suite in (commands, starts, forks, routes, crowd)}
    config.load_kube_config()
    with keyed_gateway(Path(sys.argv[1]), CONFIG) as gateway:
        print(HEADER)
        for name in sys.argv[2:] or suites:
            for row in suites[name](gateway):
                print(row, flush=True)


if __name__ == "__main__":
    main()
