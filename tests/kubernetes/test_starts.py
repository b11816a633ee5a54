"""What a pod is made of, and what a start says when the cluster will not have it."""

import subprocess

import pytest

from client import Client, RefusedError
from cluster import GATEWAY_IMAGE, eventually, merge
from gateway import psql


def test_a_pod_is_safe_by_default_and_follows_the_template(connect, namespace):
    sandbox = connect("""
        template.metadata.labels.team = "evals"
        template.spec.volumes = [{ name = "cache", emptyDir = {} }]
        template.spec.containers = [{ name = "sandbox", volumeMounts = [{ name = "cache", mountPath = "/cache" }] }]
    """).start()

    status = dict(
        line.split(":\t") for line in sandbox.sh("grep -E '^(CapEff|Seccomp):' /proc/self/status").split("\n")
    )
    assert status == {"CapEff": "00000000a80425fb", "Seccomp": "2"}
    sandbox.sh("test ! -e /var/run/secrets && grep ' /cache ' /proc/mounts")
    assert sandbox.sh("readlink /proc/1/exe") == "/.sandgate/agent"

    pod = namespace.pod()
    assert pod["metadata"]["labels"]["team"] == "evals"
    assert pod["spec"]["terminationGracePeriodSeconds"] == 2
    assert pod["spec"]["activeDeadlineSeconds"] > 24 * 3600
    assert pod["spec"]["containers"][0]["resources"]["limits"] == {"cpu": "1", "memory": "512Mi"}
    assert pod["spec"]["containers"][0]["resources"]["requests"] == {"cpu": "50m", "memory": "32Mi"}
    sandbox.stop()
    assert namespace.list("pods") == []


def test_programs_are_told_how_many_cpus_the_pod_has(connect):
    sandbox = connect('[sandboxes]\nenv = { GOMAXPROCS = "7" }').start()
    assert sandbox.sh("echo $OMP_NUM_THREADS $PYTEST_XDIST_AUTO_NUM_WORKERS $GOMAXPROCS") == "1 1 7"


def test_an_image_without_a_shell_needs_the_agent_image(connect):
    with pytest.raises(RefusedError, match=r"no shell.*`agent_image`.*StartError"):
        connect().start(GATEWAY_IMAGE)

    sandbox = connect(f'agent_image = "{GATEWAY_IMAGE}"').start(GATEWAY_IMAGE)
    assert "sandgate:x:65532" in sandbox.client.http.get(f"{sandbox.path}/files?path=/etc/passwd").text


def test_an_image_that_cannot_be_pulled_fails_the_start(connect, namespace, resource):
    with pytest.raises(RefusedError, match=r"ErrImagePull.*localhost/absent"):
        connect(resource=resource).start("localhost/absent:1")
    eventually(lambda: not namespace.list("pods"))


def test_the_image_host_is_not_looked_for_in_a_registry(connect):
    with pytest.raises(RefusedError, match="local backend only"):
        connect().start("host")


def test_the_doctor_misses_a_namespace(serve_with, namespace, tmp_path):
    def findings(name):
        config = tmp_path / "doctor.toml"
        config.write_text(f'backends.cluster = {{ kind = "kubernetes", namespace = "{name}" }}')
        argv = [executable, "doctor", "--config", config, "--data-dir", tmp_path]
        return subprocess.run(argv, capture_output=True, text=True).stdout

    executable = serve_with().executable
    assert "ok    backend cluster" in findings(namespace.name)
    assert "there is no namespace `absent`" in findings("absent")
    assert namespace.list("pods") == []


def test_a_pod_that_fits_no_node_fails_the_start(connect):
    with pytest.raises(RefusedError, match=r"Unschedulable.*didn't match"):
        connect('template.spec.nodeSelector.pool = "absent"').start()


def test_an_invalid_pod_fails_the_start(connect, resource):
    with pytest.raises(RefusedError, match='RuntimeClass "absent" not found'):
        connect('template.spec.runtimeClassName = "absent"', resource=resource).start()


def test_a_refusal_by_rbac_fails_the_start(connect, namespace):
    client = connect()
    role = f"/apis/rbac.authorization.k8s.io/v1/namespaces/{namespace.name}/roles/{namespace.name}-pod"
    merge(role, {"rules": [{"apiGroups": [""], "resources": ["pods"], "verbs": ["get", "list", "watch"]}]})
    with pytest.raises(RefusedError, match='cannot create resource "pods"'):
        client.start()


def test_a_start_waits_for_quota(connect, namespace, resource):
    namespace.create("resourcequotas", {"metadata": {"name": "none"}, "spec": {"hard": {"pods": "0"}}})
    eventually(lambda: namespace.list("resourcequotas")[0]["status"])
    client = connect(resource=resource)
    sandbox_id = client.call("POST", "/apis/envs/sandbox/v1/start_async", {"image": "busybox:1"})["result"][
        "sandbox_id"
    ]
    status = f"/apis/envs/sandbox/v1/get_status?sandbox_id={sandbox_id}"
    assert client.call("GET", f"/v1/sandboxes/{sandbox_id}")["state"] == "starting"

    namespace.delete("resourcequotas/none")
    eventually(lambda: client.call("GET", status)["result"]["is_alive"])


def test_a_strangers_pod_of_the_same_name_is_neither_adopted_nor_deleted(serve_with, namespace):
    gateway = serve_with()
    client = Client(gateway.url)
    request = "POST", "/apis/envs/sandbox/v1/start", {"image": "busybox:1", "sandbox_id": "job-1"}
    assert client.call(*request)["status"] == "Success"
    # Without its labels the pod is somebody else's, and without its row the id is free again.
    merge(namespace.path(f"pods/{namespace.pod()['metadata']['name']}"), {"metadata": {"labels": None}})
    psql(gateway.database_url, "TRUNCATE sandboxes CASCADE")

    assert "has a different" in client.call(*request)["error"]
    assert "deletionTimestamp" not in namespace.pod()["metadata"]
