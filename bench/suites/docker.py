"""Starts and commands beside a real Docker through its Python SDK, on one Debian image and with no network."""

import os
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from docker.client import DockerClient

from contenders import Client, Field
from measure import Row, elapsed_ms, medians

IMAGE = "debian-test:12"
CLIENTS = 16
STARTS_AT_ONCE = 2 * CLIENTS

# Starts a sandbox or container, gives a function that runs `echo hi` in it, and removes it afterwards.
Start = Callable[[], AbstractContextManager[Callable[[], None]]]


@contextmanager
def sandbox(client: Client) -> Iterator[Callable[[], None]]:
    v1 = replace(client, prefix="")
    with closing(v1.connection):
        path = f"/v1/sandboxes/{v1.call('/v1/sandboxes', image=IMAGE, cpus=1, memory='512M', network=False)['id']}"
        try:
            yield partial(v1.expect, f"{path}/exec", {"exit_code": 0, "stdout": "hi\n"}, command=["echo", "hi"])
        finally:
            v1.send("DELETE", path, None, {})


@contextmanager
def container(docker: DockerClient) -> Iterator[Callable[[], None]]:
    size = {"nano_cpus": 10**9, "mem_limit": "512m", "memswap_limit": "512m"}
    started = docker.containers.run(IMAGE, ["sleep", "infinity"], detach=True, network_mode="none", **size)

    def echo() -> None:
        if (result := started.exec_run(["echo", "hi"])) != (0, b"hi\n"):
            raise RuntimeError(f"Docker answered {result}")

    try:
        yield echo
    finally:
        started.remove(force=True)


def first_command_ms(start: Start) -> float:
    began = time.perf_counter()
    with start() as echo:
        echo()
        return (time.perf_counter() - began) * 1000


def starts_per_second(start: Start) -> float:
    """Each start includes a first command. The removals come afterwards, and are not timed."""
    with ExitStack() as running, ThreadPoolExecutor(CLIENTS) as pool:
        began = time.perf_counter()
        list(pool.map(lambda _: running.enter_context(start())(), range(STARTS_AT_ONCE)))
        return STARTS_AT_ONCE / (time.perf_counter() - began)


def run(field: Field) -> Iterator[Row]:
    gateway, archive = field.gateway, Path(os.environ["DEBIAN_IMAGE"])
    subprocess.check_output([gateway.executable, "images", "import", archive, f"--data-dir={gateway.data_dir}"])
    docker = DockerClient(os.environ["REFERENCE_DOCKER_HOST"], timeout=600, max_pool_size=CLIENTS)
    with archive.open("rb") as content:
        docker.images.load(content)
    # So that the two copies of the image are not written out in anyone's time.
    os.sync()

    starts: dict[str, Start] = {"sandgate": partial(sandbox, field.sandgate), "Docker": partial(container, docker)}
    firsts = {name: partial(first_command_ms, start) for name, start in starts.items()}
    yield Row("Start to first command, Debian image", "ms", medians(firsts, 5))

    with ExitStack() as running:
        echoes = {name: partial(elapsed_ms, running.enter_context(start())) for name, start in starts.items()}
        yield Row("A command, Debian image", "ms", medians(echoes))

    rates = {name: partial(starts_per_second, start) for name, start in starts.items()}
    yield Row(f"Starts, {CLIENTS} clients", "a second", medians(rates), more_is_better=True)
