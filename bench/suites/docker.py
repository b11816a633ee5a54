"""Pulls, builds, starts and commands beside a real Docker, on one Debian image and with no network."""

import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from urllib.parse import quote

from docker.client import DockerClient

from contenders import Client, Field, make_key
from measure import Row, elapsed_ms, medians
from registry import registry

IMAGE = "debian-test:12"
CLIENTS = 16
STARTS_AT_ONCE = 2 * CLIENTS
PULLS = 3
DOCKERFILE = f"""FROM {IMAGE}
ENV MODE=test
WORKDIR /app
COPY solve.py .
RUN mkdir -p /logs && useradd agent
RUN python3 solve.py > answer
RUN chmod -R a+rX /app
CMD ["bash"]
"""

# Starts a sandbox or container, gives a function that runs `echo hi` in it, and removes it afterwards.
Start = Callable[[], AbstractContextManager[Callable[[], None]]]


@contextmanager
def sandbox(client: Client, image: str = IMAGE) -> Iterator[Callable[[], None]]:
    v1 = replace(client, prefix="")
    with closing(v1.connection):
        path = f"/v1/sandboxes/{v1.call('/v1/sandboxes', image=image, cpus=1, memory='512M', network=False)['id']}"
        try:
            yield partial(v1.expect, f"{path}/exec", {"exit_code": 0, "stdout": "hi\n"}, command=["echo", "hi"])
        finally:
            v1.send("DELETE", path, None, {})


@contextmanager
def container(docker: DockerClient, image: str = IMAGE) -> Iterator[Callable[[], None]]:
    size = {"nano_cpus": 10**9, "mem_limit": "512m", "memswap_limit": "512m"}
    started = docker.containers.run(image, ["sleep", "infinity"], detach=True, network_mode="none", **size)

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


def pulls(field: Field, docker: DockerClient, archive: Path) -> Row:
    """Neither has the image yet, and each removes it again after every pull."""
    # Only an admin may use a registry on loopback, and remove an image that all keys share.
    gateway = replace(field.gateway, key=make_key(field.gateway, "operator", "--admin"))
    daemon = Path(docker.info()["DockerRootDir"]).with_name("pid").read_text()
    with registry(also_under=["nsenter", f"--target={daemon}", "--net"]) as host:
        image = f"{host}/{IMAGE}"
        push = ["skopeo", "--insecure-policy", "copy", "--quiet", "--dest-tls-verify=false"]
        subprocess.run([*push, f"docker-archive:{archive}", f"docker://{image}"], check=True)

        def pull_ms(start: Start, remove: Callable[[], object]) -> float:
            os.sync()
            elapsed = first_command_ms(start)
            remove()
            return elapsed

        ours = (
            partial(sandbox, Client.of(gateway), image),
            lambda: gateway.api("DELETE", f"/v1/images/{quote(image, '')}"),
        )
        theirs = partial(container, docker, image), partial(docker.images.remove, image)
        rounds = [(pull_ms(*ours), pull_ms(*theirs)) for _ in range(PULLS)]
    figures = dict(zip(["sandgate", "Docker"], map(statistics.median, zip(*rounds, strict=True)), strict=True))
    return Row("Pull from a loopback registry, to first command", "ms", figures)


def builds(field: Field) -> Iterator[Row]:
    """Both through their command lines."""
    gateway, host = field.gateway, os.environ["REFERENCE_DOCKER_HOST"]
    env = os.environ | {"DOCKER_BUILDKIT": "0", "SANDGATE_URL": gateway.url, "SANDGATE_API_KEY": gateway.key}
    commands = {
        "sandgate": [str(gateway.executable), "images", "build"],
        "`docker build`": ["docker", "--host", host, "build", "--network=none"],
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "Dockerfile").write_text(DOCKERFILE)
        Path(folder, "solve.py").write_text("print(6 * 7)\n")
        for title, flags in ("A build of 7 short steps", ["--no-cache"]), ("The same build again", []):
            run = partial(subprocess.run, env=env, check=True, capture_output=True)
            samplers = {
                name: partial(elapsed_ms, partial(run, [*command, folder, "--tag=task", *flags]))
                for name, command in commands.items()
            }
            yield Row(title, "ms", medians(samplers))


def run(field: Field) -> Iterator[Row]:
    gateway, archive = field.gateway, Path(os.environ["DEBIAN_IMAGE"])
    docker = DockerClient(os.environ["REFERENCE_DOCKER_HOST"], timeout=600, max_pool_size=CLIENTS)
    yield pulls(field, docker, archive)

    subprocess.check_output([gateway.executable, "images", "import", archive, f"--data-dir={gateway.data_dir}"])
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

    yield from builds(field)
