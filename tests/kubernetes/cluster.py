"""The cluster that `tools/test-cluster` runs, as its admin sees it."""

import json
import os
import ssl
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import httpx

REPOSITORY = Path(__file__).resolve().parents[2]
CHART = REPOSITORY / "deploy/sandgate"
LIVE = Path(os.environ["KUBECONFIG"]).parent
NODE_IP = "10.244.0.1"
# What docker/Dockerfile makes, but around the executable under test. It has no shell.
GATEWAY_IMAGE = "localhost/sandgate:test"
SANDBOXES = "/apis/agents.x-k8s.io/v1beta1"

tls = ssl.create_default_context(cafile=LIVE / "ca.crt")
tls.load_cert_chain(LIVE / "tls.crt", LIVE / "tls.key")
api = httpx.Client(base_url=f"https://{NODE_IP}:6443", verify=tls, timeout=60)


def run(*argv, stdin=None):
    return subprocess.run([*map(str, argv)], input=stdin, stdout=subprocess.PIPE, text=True, check=True).stdout


def tool(*arguments):
    return run(REPOSITORY / "tools/test-cluster", *arguments)


def get(path):
    """None if there is no such object."""
    response = api.get(path)
    return None if response.status_code == 404 else response.raise_for_status().json()


def merge(path, change):
    headers = {"Content-Type": "application/merge-patch+json"}
    return api.patch(path, content=json.dumps(change), headers=headers).raise_for_status().json()


class Namespace:
    def __init__(self, name):
        self.name = name

    def path(self, resource):
        groups = {
            "sandboxes": SANDBOXES,
            "daemonsets": "/apis/apps/v1",
            "networkpolicies": "/apis/networking.k8s.io/v1",
        }
        return f"{groups.get(resource.split('/')[0], '/api/v1')}/namespaces/{self.name}/{resource}"

    def list(self, resource):
        return get(self.path(resource))["items"]

    def create(self, resource, body):
        return api.post(self.path(resource), json=body).raise_for_status().json()

    def delete(self, resource):
        api.delete(self.path(resource)).raise_for_status()

    def pod(self):
        """The only one."""
        [pod] = self.list("pods")
        return pod


def answers(url):
    """Whether anything listens there."""
    with suppress(httpx.TransportError):
        return bool(httpx.get(url))


def api_server_is_ready():
    with suppress(httpx.TransportError):
        return api.get("/readyz").is_success


def eventually(probe, within_s=90):
    """The first true value that `probe` gives."""
    deadline = time.monotonic() + within_s
    while not (value := probe()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.1)
    return value
