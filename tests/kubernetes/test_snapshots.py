"""Snapshots of pods through a real registry, and forks from each backend to the other."""

import os
from pathlib import Path

import pytest

from client import RefusedError, Sandbox, keys
from cluster import eventually, run
from registry import LOGIN

TREE = Path(__file__).with_name("programs") / "tree.py"
SEEDS = range(int(os.environ.get("SANDGATE_TEST_SEEDS", "1")))
LOCAL = '[backends.local]\nkind = "local"\n'


def storage(image):
    """The configuration that makes the image's registry the storage too."""
    return f'[storage]\nregistry = "{image.partition("/")[0]}/store"\n'


def stored_images(tmp_path):
    return list(tmp_path.glob("registry/docker/registry/v2/repositories/store/*/_manifests/tags/*"))


def start_from(client, snapshot, **fields):
    return Sandbox(client, client.call("POST", "/v1/sandboxes", {"snapshot": snapshot["id"]} | fields)["id"])


def fork(sandbox):
    return Sandbox(sandbox.client, sandbox.post("fork", {})["sandboxes"][0]["id"])


def tree(sandbox, *arguments):
    return sandbox.sh(["python3", "-c", TREE.read_text(), *arguments]).splitlines()


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("route", ["cluster cluster local local cluster", "local cluster cluster"])
def test_random_changes_are_the_same_in_a_copy_on_any_backend(connect, push, route, seed):
    image, (first, *later) = push(private=False, source="python:3.11"), route.split()
    client = connect(LOCAL + storage(image))
    sandbox = client.start(image, backend=first, env={"KEPT": "yes"})
    for step, backend in enumerate(later):
        before = tree(sandbox, "describe")
        tree(sandbox, "change", f"{route} {seed} {step}")
        expected = tree(sandbox, "describe")
        assert len(set(before) ^ set(expected)) > 50
        stays = sandbox.get()["backend"] == backend
        copy = fork(sandbox) if stays else start_from(client, sandbox.post("snapshots"), backend=backend)
        sandbox.stop()
        sandbox = copy
        assert (copy.get()["backend"], copy.sh("echo $KEPT")) == (backend, "yes")
        assert tree(copy, "describe") == expected
    sandbox.stop()


@pytest.mark.parametrize("settings", ["", 'template.spec.runtimeClassName = "gvisor"\n'], ids=["runc", "gvisor"])
def test_a_busy_pod_is_copied_as_it_was_at_one_instant(connect, push, settings):
    image = push(private=False)
    sandbox = connect(settings + storage(image)).start(image)
    sandbox.sh("mkdir -p /w/0; cd /w; echo 0 >a; head -c 20000000 /dev/urandom >m; echo 0 >z; rm /bin/yes")
    work = "cd /w; n=0; while :; do m=$((n + 1)); echo $m >>a; mv $n $m; echo $m >>z; n=$m; done"
    sandbox.post("processes", {"command": work})
    observe = "cd /w; test ! -e /bin/yes && tail -n 1 a && ls -d [0-9]* && tail -n 1 z"
    counts = [int(count) for count in fork(sandbox).sh(observe).split()]
    assert len(counts) == 3
    assert max(counts) - min(counts) <= 1
    eventually(lambda: int(sandbox.sh("tail -n 1 /w/z")) > counts[0] + 1)


def test_a_stored_image_is_private_has_no_secret_and_goes_after_its_last_pod(
    serve_with, push, tmp_path, monkeypatch, resource
):
    image = push(private=True)
    host = image.partition("/")[0]
    monkeypatch.setenv("PASSWORD", LOGIN["password"])
    login = f'[registries."{host}"]\nusername = "team"\npassword_env = "PASSWORD"\nkeys = ["*"]'
    secret = 'template.spec.containers = [{name = "sandbox", env = [{name = "OF_POD", value = "pods-secret"}]}]\n'
    gateway = serve_with(secret + storage(image) + login, resource=resource)
    _, owner, stranger = keys(gateway, "admin", "owner", "stranger")
    # The node has the second image from no registry, so all of its files are saved.
    for name in (image, "busybox:1"):
        original = owner.start(name, env={"TOKEN": "callers-secret"})
        original.sh("mkdir -p /workspace; echo work-$((6 * 7)) >/workspace/file; rm /bin/yes")
        snapshot = original.post("snapshots")
        copy = start_from(owner, snapshot)
        assert copy.sh("test ! -e /bin/yes && echo $TOKEN $(cat /workspace/file)") == "callers-secret work-42"
        owner.call("DELETE", f"/v1/snapshots/{snapshot['id']}")
        [tag] = stored_images(tmp_path)

        with pytest.raises(RefusedError, match="reserved"):
            stranger.start(f"{host}/store/{tag.parents[2].name}:{tag.name}")
        with pytest.raises(RefusedError, match="not by its id"):
            stranger.start("sha256:a")
        copy.stop()
        eventually(lambda: not stored_images(tmp_path))

    def is_pushed(text):
        return bool(
            run("sh", "-c", f"find {tmp_path}/registry -name data | xargs zstd -dcf | grep -ao '{text}' || true")
        )

    assert is_pushed("work-42")
    assert not any(map(is_pushed, ["callers-secret", "pods-secret", LOGIN["password"]]))


def test_a_pod_is_committed_to_the_callers_repository(connect, push, tmp_path):
    image = push(private=False)
    client = connect(storage(image))
    sandbox, target = client.start(image), image.replace("task:1", "result:1")
    sandbox.sh("echo done >/file")
    body = {"sandbox_id": sandbox.id, "image_tag": target, "username": "any", "password": "any"}
    assert client.call("POST", "/apis/envs/sandbox/v1/commit", body)["result"]["phase"] == "SUCCEEDED"
    assert client.start(target).sh("cat /file") == "done"
    assert not stored_images(tmp_path)
