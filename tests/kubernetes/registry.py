"""A real registry on the cluster's network."""

import json
import subprocess

import pytest

from cluster import answers, eventually, run
from gateway import free_port

LOGIN = {"username": "team", "password": "p:ss word"}
HTPASSWD = "team:$2y$04$Jzscyp7CuIxipyogaqgRn.i8xIxSduxTpFP9EttdXjO0UD.NV8k8e"


@pytest.fixture
def push(tmp_path):
    """Starts a registry, and gives the name of an image that is there and not on the node."""
    host = f"localhost:{free_port()}"
    (tmp_path / "htpasswd").write_text(HTPASSWD)

    def start(private, source="busybox:1"):
        config = {
            "version": "0.1",
            "storage": {"filesystem": {"rootdirectory": str(tmp_path / "registry")}, "delete": {"enabled": True}},
            "http": {"addr": host},
        }
        if private:
            config["auth"] = {"htpasswd": {"realm": "test", "path": str(tmp_path / "htpasswd")}}
        (tmp_path / "registry.json").write_text(json.dumps(config))
        with (tmp_path / "registry.log").open("w") as log:
            servers.append(
                subprocess.Popen(["docker-registry", "serve", tmp_path / "registry.json"], stdout=log, stderr=log)
            )
        eventually(lambda: answers(f"http://{host}/v2/"))
        image = f"{host}/task:1"
        run(
            "ctr",
            "images",
            "push",
            "--plain-http",
            "--user",
            ":".join(LOGIN.values()),
            image,
            f"docker.io/library/{source}",
        )
        return image

    servers = []
    yield start
    for server in servers:
        server.terminate()
        server.wait()
