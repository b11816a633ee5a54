"""Pulls from a real registry that asks for a login, and pulls ahead of a run."""

import json
import subprocess
import tomllib

import pytest

from client import RefusedError, keys
from cluster import CHART, GATEWAY_IMAGE, eventually, merge, run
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


def prepare(gateway, *images):
    config = gateway.data_dir.with_name("sandgate.toml")
    argv = [gateway.executable, "images", "prepare", "/dev/stdin", "--config", config]
    argv += ["--database-url", gateway.database_url, "--data-dir", gateway.data_dir]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.run(argv, input="\n".join(images), text=True, timeout=120, **output)


def test_prepare_pulls_on_the_node_and_cleans_up(serve_with, namespace, push):
    image = push(private=False)
    prepared = prepare(serve_with(), image, "localhost/absent:1")

    assert prepared.returncode != 0
    assert "ErrImagePull" in prepared.stdout
    assert image in run("ctr", "images", "list", "--quiet").split()
    assert namespace.list("daemonsets") == []
    eventually(lambda: not namespace.list("pods"))


def test_prepare_passes_pod_security_if_sandboxes_do(serve_with, namespace):
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    merge(f"/api/v1/namespaces/{namespace.name}", {"metadata": {"labels": labels}})
    gateway = serve_with("""
        [[backends.cluster.template.spec.containers]]
        name = "sandbox"
        securityContext.runAsUser = 1000
        securityContext.runAsNonRoot = true
        securityContext.allowPrivilegeEscalation = false
        securityContext.capabilities.drop = ["ALL"]
    """)
    prepared = prepare(gateway, "busybox:1")
    assert prepared.returncode == 0, prepared.stdout


def test_prepare_fails_when_a_quota_refuses_its_pods(serve_with, namespace):
    namespace.create("resourcequotas", {"metadata": {"name": "none"}, "spec": {"hard": {"pods": "0"}}})
    eventually(lambda: namespace.list("resourcequotas")[0]["status"])
    prepared = prepare(serve_with(), "busybox:1")

    assert prepared.returncode != 0
    assert "exceeded quota" in prepared.stdout
    assert namespace.list("daemonsets") == []


def test_the_charts_pull_secret_lets_pods_pull_a_private_agent_image(connect, namespace, push):
    run("ctr", "images", "tag", "--force", GATEWAY_IMAGE, "docker.io/library/sandgate:test")
    image = push(private=True, source="sandgate:test")
    login = {".dockerconfigjson": json.dumps({"auths": {image.split("/")[0]: LOGIN}})}
    kind = "kubernetes.io/dockerconfigjson"
    namespace.create("secrets", {"metadata": {"name": "agent"}, "type": kind, "stringData": login})
    values = {
        "image": image,
        "sandboxes": {"imagePullSecrets": [{"name": "agent"}]},
        "config": {"backends": {"cluster": {"template": {"spec": {"imagePullSecrets": [{"name": "tasks"}]}}}}},
    }
    rendered = run("helm", "template", CHART, "--values=-", "-s", "templates/config.yaml", stdin=json.dumps(values))
    backend = tomllib.loads(rendered.split("sandgate.toml: |")[1])["backends"]["cluster"]
    assert backend["agent_image"] == image
    assert backend["template"]["spec"]["imagePullSecrets"] == [{"name": "tasks"}, {"name": "agent"}]

    with pytest.raises(RefusedError, match="ErrImagePull"):
        connect(f'agent_image = "{image}"').start(GATEWAY_IMAGE)
    secrets = 'template.spec.imagePullSecrets = [{ name = "tasks" }, { name = "agent" }]'
    connect(f'agent_image = "{image}"\n{secrets}').start(GATEWAY_IMAGE)
