"""The chart, installed for real with the image that docker/Dockerfile makes. `.ci/kubernetes chart` builds that."""

import json
import secrets
import ssl
from ipaddress import ip_address, ip_network
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import pytest

from client import Client, RefusedError, Sandbox
from cluster import CHART, NODE_IP, REPOSITORY, Namespace, answers, eventually, get, run
from enforcer import enforcing
from gateway import database, psql, self_signed

KEY = secrets.token_hex(24)
MODEL_SERVER = {"to": [{"ipBlock": {"cidr": "10.1.2.3/32"}}], "ports": [{"port": 8000, "protocol": "TCP"}]}


@pytest.fixture(scope="module")
def database_url():
    """Postgres listens on the node's loopback, so pods' packets for its port are steered there."""
    with database() as url:
        with Path(psql(url, "SHOW hba_file").strip()).open("a") as rules:
            rules.write(f"host all all {NODE_IP}/24 md5\n")
        psql(url, "SELECT pg_reload_conf()")
        port = urlsplit(url).port
        rule = f"PREROUTING -d {NODE_IP} -p tcp --dport {port} -j DNAT --to-destination 127.0.0.1".split()
        run("iptables", "-t", "nat", "-I", *rule)
        yield url
        run("iptables", "-t", "nat", "-D", *rule)


@pytest.fixture(scope="module")
def release(database_url):
    namespace = Namespace(f"helm-{secrets.token_hex(4)}")
    run("kubectl", "create", "namespace", namespace.name)
    data = {"database-url": database_url.replace("127.0.0.1", NODE_IP), "admin-key": KEY}
    namespace.create("secrets", {"metadata": {"name": "sandgate"}, "stringData": data})
    values = {
        "image": "localhost/sandgate:dockerfile",
        "sandboxes": {"namespace": f"{namespace.name}-sandboxes"},
        "networkPolicy": {"allow": [MODEL_SERVER]},
        "config": {"sandboxes": {"idle_timeout_s": 300}, "backends": {"cluster": {"requests": {"cpu": 0.01}}}},
    }
    helm = "helm", "--namespace", namespace.name
    with enforcing(Namespace(values["sandboxes"]["namespace"]), delay_s=1):
        try:
            run(*helm, "install", "sandgate", CHART, "--wait", "--timeout=90s", "--values=-", stdin=json.dumps(values))
        finally:
            print(run("kubectl", "-n", namespace.name, "describe", "pods"))
        yield namespace
    run(*helm, "uninstall", "sandgate")


def replicas(release, key=KEY):
    return [Client(f"http://{pod['status']['podIP']}:8080", key) for pod in release.list("pods")]


def test_the_python_sdks_job_passes_through_the_service(release, database_url):
    address = get(release.path("services/sandgate"))["spec"]["clusterIP"]
    eventually(lambda: answers(f"http://{address}:8080/ready"))
    with pytest.raises(RefusedError, match="needs a key"):
        Client(f"http://{address}:8080").start()
    key = run("kubectl", "-n", release.name, "exec", "deploy/sandgate", "--", "sandgate", "keys", "create", "team")
    for replica in replicas(release, key.strip()):
        eventually(lambda replica=replica: replica.http.get("/v1/sandboxes").is_success)

    python = run(REPOSITORY / "tools/venv", "rl-rock==1.11.0").strip() + "/bin/python"
    job = REPOSITORY / "tests/sdk/rock_jobs/job.py"
    output = run(python, job, f"http://team:{key.strip()}@{address}:8080", "python:3.11", "helm")

    assert json.loads(output.splitlines()[-1])["result"] == "1060\n"
    assert psql(database_url, "SELECT backend, state FROM sandboxes WHERE experiment = 'helm'") == "cluster|stopped\n"


def test_a_session_opened_through_one_replica_works_through_the_other(release):
    one, other = replicas(release)
    sandbox = one.start()
    sandbox.sh("cd /etc; A=1", session="shared")
    assert Sandbox(other, sandbox.id).sh("echo $A $PWD", session="shared") == "1 /etc"

    Sandbox(other, sandbox.id).stop()
    with pytest.raises(RefusedError, match="stopped"):
        sandbox.sh("true")


def test_the_policies_select_sandboxes_and_open_only_what_they_should(release):
    sandboxes = Namespace(f"{release.name}-sandboxes")
    client = replicas(release)[0]

    def rules_for(network):
        sandbox = client.start("busybox:1", network=network)
        [pod] = get(sandboxes.path(f"pods?labelSelector=sandgate/sandbox={sandbox.id}"))["items"]
        labels = pod["metadata"]["labels"].items()
        policies = sandboxes.list("networkpolicies")
        specs = [it["spec"] for it in policies if it["spec"]["podSelector"]["matchLabels"].items() <= labels]
        assert {kind for spec in specs for kind in spec["policyTypes"]} == {"Ingress", "Egress"}
        assert not any("ingress" in spec for spec in specs)
        return [rule for spec in specs for rule in spec.get("egress", [])]

    assert rules_for(network=False) == []
    dns, internet, allowed = rules_for(network=True)
    assert {port["port"] for port in dns["ports"]} == {53}
    [peer] = internet["to"]
    for inside in (NODE_IP, "10.96.0.1", "169.254.0.1", "172.20.0.1", "192.168.0.1"):
        assert any(ip_address(inside) in ip_network(blocked) for blocked in peer["ipBlock"]["except"])
    assert allowed == MODEL_SERVER


def test_an_upgrade_turns_on_tls(release, tmp_path):
    """It comes last, since the others speak plain HTTP."""
    address = get(release.path("services/sandgate"))["spec"]["clusterIP"]
    certificate, key = self_signed(tmp_path, f"IP:{address}")
    run("kubectl", "-n", release.name, "create", "secret", "tls", "own", f"--cert={certificate}", f"--key={key}")
    upgrade = "upgrade", "sandgate", CHART, "--reuse-values", "--set=tlsSecret=own", "--wait", "--timeout=90s"
    assert "is at https://" in run("helm", "--namespace", release.name, *upgrade)

    # Old replicas may still take a connection.
    retrying = httpx.HTTPTransport(verify=ssl.create_default_context(cafile=certificate), retries=6)
    with httpx.Client(transport=retrying, headers={"X-Key": KEY}) as client:
        assert client.get(f"https://{address}:8080/v1/sandboxes").is_success
