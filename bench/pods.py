"""The Kubernetes backend beside the usual way, which is a plain pod and one exec per command. See `bench/run-pods`."""

import secrets
import statistics
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kubernetes import client, config, stream, watch

from contenders import MIB, Client
from gateway import Gateway, serve
from measure import HEADER, Row, elapsed_ms, medians, status_mib

IMAGE = "python:3.11"
NAMESPACE = "default"
STARTS = 9
AT_ONCE = 100
# With these requests the crowd fits on one node of two cores.
CONFIG = """
[backends.cluster]
kind = "kubernetes"
requests = { cpu = 0.01, memory = 0.01 }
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

    def delete(self) -> None:
        self.api.delete_namespaced_pod(self.name, NAMESPACE)


def start(gateway: Gateway) -> Client:
    return Client(gateway.url, sandbox_id=gateway.api("POST", "/v1/sandboxes", {"image": IMAGE})["id"])


def commands(gateway: Gateway) -> Iterator[Row]:
    sandbox, pod = start(gateway), PlainPod()
    samplers = {"sandgate": lambda: elapsed_ms(sandbox.echo), "an exec per command": lambda: elapsed_ms(pod.echo)}
    yield Row("`execute` of `echo hi`", "ms", medians(samplers, seconds=5))

    def upload_rate() -> float:
        elapsed = elapsed_ms(lambda: sandbox.upload("/tmp/large", mib=200))
        sandbox.check_and_remove("/tmp/large", mib=200)
        return 200 * MIB / 1000 / elapsed

    yield Row("Upload", "MB/s", medians({"sandgate": upload_rate}), more_is_better=True)
    sandbox.call("/stop")
    pod.delete()


def starts(gateway: Gateway) -> Iterator[Row]:
    ours, plain = [], []
    for turn in range(STARTS):
        # The kubelet looks at its containers once a second, so the starts are spread over that second.
        time.sleep(turn / STARTS)
        began = time.perf_counter()
        (sandbox := start(gateway)).echo()
        ours.append(time.perf_counter() - began)
        sandbox.call("/stop")

        time.sleep(turn / STARTS)
        began = time.perf_counter()
        (pod := PlainPod()).echo()
        plain.append(time.perf_counter() - began)
        pod.delete()
        time.sleep(2)
    figures = {"sandgate": statistics.median(ours), "a plain pod": statistics.median(plain)}
    yield Row("Start to first command", "s", figures)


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


def main() -> None:
    config.load_kube_config()
    with serve(Path(sys.argv[1]), CONFIG) as gateway:
        print(HEADER)
        for suite in (commands, starts, crowd):
            for row in suite(gateway):
                print(row, flush=True)


if __name__ == "__main__":
    main()
