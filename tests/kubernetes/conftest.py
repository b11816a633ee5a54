"""Real gateways on real pods. Run these with `.ci/kubernetes`.

Each test has a namespace of its own, in which its gateway has the rights of the chart's Role and no others.
"""

import json
import os
import secrets
from contextlib import ExitStack
from pathlib import Path

import pytest

from client import Client
from cluster import CHART, LIVE, NODE_IP, REPOSITORY, Namespace, api, eventually, get, run
from gateway import serve
from registry import push as push

EXECUTABLE = Path(os.environ.get("SANDGATE_TEST_BIN", REPOSITORY / "target/debug/sandgate"))


@pytest.fixture
def namespace():
    name = f"test-{secrets.token_hex(4)}"
    api.post("/api/v1/namespaces", json={"metadata": {"name": name}}).raise_for_status()
    namespace = Namespace(name)
    eventually(lambda: get(namespace.path("serviceaccounts/default")))
    yield namespace
    api.delete(f"/api/v1/namespaces/{name}").raise_for_status()


def kubeconfig_under_role(namespace, resource, port):
    account = f"{namespace.name}-{resource}"
    values = f"image=unused,sandboxes.namespace={namespace.name},config.backends.cluster.resource={resource}"
    access = run("helm", "template", account, CHART, "--set", values, "--show-only", "templates/access.yaml")
    run("kubectl", "apply", "--validate=false", "--filename=-", stdin=access)
    token = Namespace("default").create(f"serviceaccounts/{account}/token", {})["status"]["token"]
    server = {"server": f"https://{NODE_IP}:{port}", "certificate-authority": str(LIVE / "ca.crt")}
    return {
        "current-context": "test",
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "test", "user": {"token": token}}],
    }


@pytest.fixture
def serve_with(namespace, tmp_path):
    """Starts a gateway. `settings` are TOML lines of its one backend.

    `network_policy` is off unless asked for, because its check adds two pods to the namespace.
    """

    def start(settings="", resource="pod", port=6443, network_policy=False, log=None, change_role=None):
        kubeconfig = tmp_path / "kubeconfig"
        kubeconfig.write_text(json.dumps(kubeconfig_under_role(namespace, resource, port)))
        if change_role:
            roles = f"/apis/rbac.authorization.k8s.io/v1/namespaces/{namespace.name}/roles"
            change_role(f"{roles}/{namespace.name}-{resource}")
        config = f"""
            [backends.cluster]
            kind = "kubernetes"
            kubeconfig = "{kubeconfig}"
            namespace = "{namespace.name}"
            resource = "{resource}"
            {"" if network_policy else "network_policy = false"}
            {settings}
        """
        gateway = running.enter_context(serve(EXECUTABLE, config, log=log))
        # The namespace takes its pods with it, and sooner than one stop after another would.
        gateway.stop_sandboxes = lambda: None
        return gateway

    with ExitStack() as running:
        yield start


@pytest.fixture
def connect(serve_with):
    """As `serve_with`, but gives a client of the gateway."""
    return lambda *settings, **resource: Client(serve_with(*settings, **resource).url)


@pytest.fixture(params=["pod", "sandbox"])
def resource(request):
    return request.param
