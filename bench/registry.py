"""Debian's `docker-registry`, for the length of a benchmark."""

import json
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from gateway import await_url, free_port


@contextmanager
def registry(also_under: Sequence[str] = ()) -> Iterator[str]:
    """Gives its host. With a command prefix such as `nsenter`, a second process serves the same images there."""
    host = f"localhost:{free_port()}"
    with tempfile.TemporaryDirectory() as folder:
        storage = {"filesystem": {"rootdirectory": folder}, "delete": {"enabled": True}}
        config = Path(folder, "config.json")
        config.write_text(json.dumps({"version": "0.1", "storage": storage, "http": {"addr": host}}))
        servers = [
            subprocess.Popen(
                [*prefix, "docker-registry", "serve", config], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
            )
            for prefix in {(), tuple(also_under)}
        ]
        try:
            await_url(f"http://{host}/v2/", servers[0])
            yield host
        finally:
            for server in servers:
                server.kill()
                server.wait()
