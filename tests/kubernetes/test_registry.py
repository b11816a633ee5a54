"""Pulls from a real registry that asks for a login, and pulls ahead of a run."""

import subprocess

import pytest

from client import RefusedError, keys
from cluster import eventually, run
from registry import LOGIN


def test_an_image_pulled_with_one_keys_login_is_not_for_another(serve_with, namespace, push):
    image, gateway = push(private=True), serve_with()
    _, owner, stranger = keys(gateway, "admin", "owner", "stranger")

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
