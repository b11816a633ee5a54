"""Overflow from real pods to E2B, and pools of pods. A second gateway plays E2B's part."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from client import keys
from cluster import api_server_is_ready, eventually, tool
from conftest import EXECUTABLE
from gateway import serve
from registry import LOGIN


def pool(image):
    return f'[[pools]]\nbackend = "cluster"\nimage = "{image}"\nsize = 1\nmemory = "512Mi"'


def listed(client, query):
    return client.call("GET", f"/v1/sandboxes?{query}")["sandboxes"]


@pytest.fixture
def e2b(monkeypatch):
    monkeypatch.setenv("E2B_API_KEY", "e2b_" + "0" * 40)
    with serve(EXECUTABLE) as peer:
        yield peer


@pytest.mark.alone
def test_starts_overflow_to_e2b_and_all_go_there_while_the_cluster_is_down(e2b, connect, namespace, push):
    # A template's build steps need bash.
    image = push(private=False, source="python:3.11")
    client = connect(f"""
        max_sandboxes = 5
        [backends.e2b]
        kind = "e2b"
        api_url = "{e2b.url}"
        sandbox_url = "{e2b.url}"
        [routing]
        order = ["cluster", "e2b"]
    """)

    def twenty():
        with ThreadPoolExecutor(20) as threads:
            sandboxes = list(threads.map(lambda _: client.start(image), range(20)))
            assert set(threads.map(lambda sandbox: sandbox.sh("echo ok"), sandboxes)) == {"ok"}
            backends = Counter(sandbox.get()["backend"] for sandbox in sandboxes)
            list(threads.map(lambda sandbox: sandbox.stop(), sandboxes))
        return backends

    assert twenty() == {"cluster": 5, "e2b": 15}
    tool("hold", "kube-apiserver")
    try:
        assert twenty() == {"e2b": 20}
    finally:
        tool("release", "kube-apiserver")
        eventually(api_server_is_ready)

    assert eventually(lambda: httpx.get(f"{e2b.url}/v2/sandboxes").json() == [])
    assert namespace.list("pods") == []
    eventually(lambda: client.call("POST", "/v1/placements", {"image": image})["backend"] == "cluster")


def test_a_pooled_pod_changes_hands_but_not_to_a_key_with_a_profile(serve_with, namespace, resource):
    profile = """
        [backends.cluster.profiles.special]
        keys = ["special"]
        template.spec.containers = [{ name = "sandbox", env = [{ name = "SPECIAL", value = "yes" }] }]
    """
    admin, plain, special = keys(serve_with(profile + pool("python:3.11"), resource), "admin", "plain", "special")
    eventually(lambda: listed(admin, "key=(pool)&state=running"))
    warm = namespace.pod()["metadata"]["uid"]

    own = special.start()
    assert (own.get()["route"][-1]["verdict"], own.sh("echo $SPECIAL")) == ("chosen", "yes")
    taken = plain.start(env={"A": "mine"})
    assert (taken.get()["route"][-1]["verdict"], taken.sh("echo $A $SPECIAL")) == ("pooled", "mine")

    taken.stop()
    assert warm not in [pod["metadata"]["uid"] for pod in namespace.list("pods")]
    eventually(lambda: listed(admin, "key=(pool)&state=running"))


def test_an_image_that_a_key_pulled_privately_does_not_fill_a_pool(serve_with, push):
    image = push(private=True)
    admin, owner = keys(serve_with(pool(image)), "admin", "owner")
    assert owner.start(image, registry_login=LOGIN).sh("echo pulled") == "pulled"

    earlier = {fill["id"] for fill in listed(admin, "key=(pool)")}
    later = eventually(lambda: [fill for fill in listed(admin, "key=(pool)&state=failed") if fill["id"] not in earlier])
    assert "ErrImagePull" in later[0]["detail"]
    assert not any(fill["started_at"] for fill in listed(admin, "key=(pool)"))
