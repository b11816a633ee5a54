"""Pulls from a real registry that asks for a login, and pulls ahead of a run."""

import json
import subprocess

import httpx
import pytest

from client import Client, RefusedError
from cluster import answers, eventually, run
from gateway import free_port

LOGIN = {"username": "team", "password": "p:ss word"}
HTPASSWD = "team:$2y$04$Jzscyp7CuIxipyogaqgRn.i8xIxSduxTpFP9EttdXjO0UD.NV8k8e"


@pytest.fixture
def push(tmp_path):
    """Starts a registry, and gives the name of an image that is there and not on the node."""
    host = f"localhost:{free_port()}"
    (tmp_path / "htpasswd").write_text(HTPASSWD)

    def start(private):
        config = {"version": "0.1", "storage": {"inmemory": {}}, "http": {"addr": host}}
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
            "docker.io/library/busybox:1",
        )
        return image

    servers = []
    yield start
    for server in servers:
        server.terminate()
        server.wait()


def test_an_image_pulled_with_one_keys_login_is_not_for_another(serve_with, namespace, push):
    image, gateway = push(private=True), serve_with()
    create_key = gateway.executable, "keys", "create", "--database-url", gateway.database_url
    owner, stranger = (Client(gateway.url, run(*create_key, name).strip()) for name in ("owner", "stranger"))
    eventually(
        lambda: httpx.get(f"{gateway.url}/v1/sandboxes").is_error and stranger.http.get("/v1/sandboxes").is_success
    )

    sandbox = owner.start(image, registry_login=LOGIN)
    assert sandbox.sh("echo pulled") == "pulled"
    for login in ({}, {"registry_login": LOGIN | {"password": "wrong"}}):
        with pytest.raises(RefusedError, match="ErrImagePull"):
            stranger.start(image, **login)

    sandbox.stop()
    eventually(lambda: not namespace.list("secrets"))


def test_prepare_pulls_on_the_node_and_cleans_up(serve_with, namespace, push, tmp_path):
    image, gateway = push(private=False), serve_with()
    (tmp_path / "images.txt").write_text(f"{image}\nlocalhost/absent:1\n")
    config = gateway.data_dir.with_name("sandgate.toml")
    argv = [gateway.executable, "images", "prepare", tmp_path / "images.txt", "--config", config]
    argv += ["--database-url", gateway.database_url, "--data-dir", gateway.data_dir]
    prepared = subprocess.run(argv, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=120)

    assert prepared.returncode != 0
    assert "ErrImagePull" in prepared.stdout
    assert image in run("ctr", "images", "list", "--quiet").split()
    assert namespace.list("daemonsets") == []
    eventually(lambda: not namespace.list("pods"))
