"""`resource = "sandbox"`: a volume that outlives a pause."""

import time

from cluster import eventually, get, merge, tool


def test_a_pause_keeps_the_workspace_and_is_free_and_a_stop_leaves_nothing(connect, namespace):
    settings = """
        workspace = { size = "1G", storage_class = "standard" }
        template.metadata.annotations."test/name-suffix" = "-renamed"
    """
    sandbox = connect(settings, resource="sandbox").start(env={"TOKEN": "kept"})
    sandbox.sh("echo kept >/workspace/file; echo lost >/tmp/file")
    [claim] = namespace.list("persistentvolumeclaims")
    assert claim["spec"]["resources"]["requests"]["storage"] == "1Gi"

    paused = sandbox.post("pause")
    assert paused["state"] == "paused"
    assert namespace.list("pods") == []
    time.sleep(1)
    assert sandbox.get()["cost_usd"] == paused["cost_usd"] > 0

    assert sandbox.post("resume")["state"] == "running"
    assert sandbox.sh("cat /workspace/file; echo $TOKEN; test ! -e /tmp/file") == "kept\nkept"

    sandbox.stop()
    for resource in ("sandboxes", "pods", "persistentvolumeclaims", "secrets"):
        assert namespace.list(resource) == []
    eventually(lambda: not get(f"/api/v1/persistentvolumes/{claim['spec']['volumeName']}"))


def test_the_workspace_starts_with_the_images_files_for_its_user(connect, tmp_path):
    root = tmp_path / "root"
    (root / "workspace").mkdir(parents=True)
    (root / "workspace/task").write_text("from the image")
    tool("image", "localhost/task:1", root, '"User":"1000:1000","WorkingDir":"/workspace"')

    sandbox = connect(resource="sandbox").start("localhost/task:1")
    assert sandbox.sh("id -u; cat task; echo edited >task") == "1000\nfrom the image"
    sandbox.post("pause")
    sandbox.post("resume")
    assert sandbox.sh("cat task") == "edited"


def test_a_sandbox_that_version_0_1_paused_resumes(connect, namespace):
    sandbox = connect(resource="sandbox").start("busybox:1")
    sandbox.post("pause")
    [paused] = namespace.list("sandboxes")
    [container] = paused["spec"]["podTemplate"]["spec"]["containers"]
    # That version's shell waits for USR1 and TERM only.
    assert "WINCH USR1 TERM" in container["command"][2]
    container["command"][2] = container["command"][2].replace("WINCH ", "")
    change = {"spec": {"podTemplate": {"spec": {"containers": [container]}}}}
    merge(namespace.path(f"sandboxes/{paused['metadata']['name']}"), change)

    sandbox.post("resume")
    assert "WINCH" not in namespace.pod()["spec"]["containers"][0]["command"][2]
    assert sandbox.sh("echo resumed") == "resumed"
