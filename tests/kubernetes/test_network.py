"""The NetworkPolicies that the gateway keeps, and its check that the cluster enforces them."""

import json
import socket
import subprocess
import time

import pytest

from client import Client, RefusedError
from cluster import NODE_IP, api_server_is_ready, eventually, get, merge, run, tool
from enforcer import enforcing

API_SERVICE = "10.96.0.1", 443
# The test cluster's DNS server runs on the node.
NODE_DNS = f'egress.dns = [{{ ipBlock.cidr = "{NODE_IP}/32" }}]'
# The name that the backend derives for the check pod `check-0-1`, whose id dates it to 1970.
OLD_POD = "sg-check01-bd68a4bccda651fb2e4d"


@pytest.fixture
def start_gateway(serve_with, tmp_path):
    """Starts a gateway with the default of `network_policy`. It logs to the file `log`."""
    with (tmp_path / "log").open("w") as log:
        yield lambda settings="", **options: serve_with(settings, network_policy=True, log=log, **options)


def doctor(gateway, tmp_path):
    config = gateway.data_dir.parent / "sandgate.toml"
    argv = [gateway.executable, "doctor", "--config", config, "--data-dir", tmp_path / "doctor"]
    return subprocess.run(argv, capture_output=True, text=True).stdout


def limitations(client):
    return " ".join(client.call("GET", "/v1/backends")["backends"][0]["limitations"])


def check_pods(namespace):
    return get(namespace.path("pods?labelSelector=sandgate/deployment=network-check"))["items"]


def reached(sandbox, targets):
    """The names of the targets that accept a connection from the sandbox."""
    attempts = [f"nc -w 2 {host} {port} -e true && echo {name} &" for name, (host, port) in targets.items()]
    return set(sandbox.sh(" ".join([*attempts, "wait"])).split())


def start_server(namespace):
    """Starts a pod that is not a sandbox, behind a Service. Returns the address of each."""
    container = {"name": "main", "image": "busybox:1", "command": ["httpd", "-f", "-p", "80"]}
    spec = {"containers": [container], "terminationGracePeriodSeconds": 0}
    namespace.create("pods", {"metadata": {"name": "server", "labels": {"app": "server"}}, "spec": spec})
    spec = {"selector": {"app": "server"}, "ports": [{"port": 80}]}
    service = namespace.create("services", {"metadata": {"name": "server"}, "spec": spec})
    pod_ip = eventually(lambda: get(namespace.path("pods/server"))["status"].get("podIP"))
    return {"pod": (pod_ip, 80), "service": (service["spec"]["clusterIP"], 80)}


def test_a_sandbox_reaches_no_pod_service_or_node_but_what_is_opened(start_gateway, namespace):
    with socket.create_server((NODE_IP, 0)) as closed, socket.create_server((NODE_IP, 0)) as opened:
        targets = {"api": API_SERVICE, "node": closed.getsockname(), "opened": opened.getsockname()}
        targets |= {"dns": (NODE_IP, 53)} | start_server(namespace)
        rule = f'{{ to = [{{ ipBlock.cidr = "{NODE_IP}/32" }}], ports = [{{ port = {targets["opened"][1]} }}] }}'
        with enforcing(namespace) as update_rules:
            client = Client(start_gateway(f"{NODE_DNS}\negress.allow = [{rule}]").url)
            default, isolated = client.start("busybox:1"), client.start("busybox:1", network=False)
            update_rules()
            assert reached(default, targets) == {"dns", "opened"}
            assert reached(isolated, targets) == set()
            assert limitations(client) == ""
            assert check_pods(namespace) == []
        eventually(lambda: reached(default, targets) == reached(isolated, targets) == set(targets), within_s=30)


def test_the_check_allows_for_a_late_plugin_and_a_default_denial(start_gateway, namespace, resource):
    spec = {"podSelector": {}, "policyTypes": ["Ingress", "Egress"]}
    namespace.create("networkpolicies", {"metadata": {"name": "deny-all"}, "spec": spec})
    with enforcing(namespace, delay_s=4):
        Client(start_gateway(resource=resource).url).start("busybox:1", network=False)


def test_without_enforcement_only_network_false_is_refused(start_gateway, namespace, tmp_path):
    gateway = start_gateway()
    client = Client(gateway.url)
    client.start("busybox:1")
    assert limitations(client) == "", "the start waited for the check"

    # The first start waits for the check. The second is refused before it is placed.
    for _ in range(2):
        with pytest.raises(RefusedError, match="does not enforce NetworkPolicy") as refusal:
            client.start("busybox:1", network=False)
    assert str(refusal.value).startswith("backend `cluster`")
    client.start("busybox:1")

    findings = doctor(gateway, tmp_path)
    for text in (limitations(client), (tmp_path / "log").read_text(), findings):
        assert "does not enforce NetworkPolicy" in text
        assert "The default policy has no effect" in text
    eventually(lambda: not check_pods(namespace))


def test_a_target_that_no_pod_reaches_does_not_count_as_enforcement(start_gateway):
    variable = '{ name = "KUBERNETES_SERVICE_PORT", value = "1" }'
    client = Client(start_gateway(f'template.spec.containers = [{{ name = "sandbox", env = [{variable}] }}]').url)
    with pytest.raises(RefusedError, match="exempt from the policy cannot reach"):
        client.start("busybox:1", network=False)


def test_without_the_right_to_write_the_policies_they_are_printed(start_gateway, namespace, tmp_path):
    def allow_only_reading(role):
        rules = [it | {"verbs": ["get"]} if "networkpolicies" in it["resources"] else it for it in get(role)["rules"]]
        merge(role, {"rules": rules})

    gateway = start_gateway(change_role=allow_only_reading)
    client = Client(gateway.url)
    with pytest.raises(RefusedError, match="NetworkPolicies"):
        client.start("busybox:1")
    assert "no sandbox can start" in limitations(client)
    assert namespace.list("pods") == []

    findings = doctor(gateway, tmp_path)
    assert "FAIL  backend cluster" in findings
    [manifest] = [line for line in findings.splitlines() if line.startswith("{")]
    assert manifest in (tmp_path / "log").read_text()

    run("kubectl", "apply", "--filename=-", stdin=manifest)
    eventually(lambda: "no sandbox can start" not in limitations(client))
    client.start("busybox:1")


def test_changed_and_deleted_policies_are_restored(start_gateway, namespace):
    def specs():
        return {it["metadata"]["name"]: json.dumps(it["spec"]) for it in namespace.list("networkpolicies")}

    Client(start_gateway().url).start("busybox:1")
    _, egress, isolate = wanted = specs()
    merge(namespace.path(f"networkpolicies/{egress}"), {"spec": {"egress": [{}]}})
    namespace.delete(f"networkpolicies/{isolate}")
    eventually(lambda: specs() == wanted)


@pytest.mark.alone
def test_an_outage_of_the_api_server_leaves_no_refusal(start_gateway):
    client = Client(start_gateway().url)
    client.start("busybox:1")
    tool("hold", "kube-apiserver")
    try:
        # The gateway reads the policies every 10 s.
        time.sleep(12)
        assert "no sandbox can start" not in limitations(client)
    finally:
        tool("release", "kube-apiserver")
        eventually(api_server_is_ready)
    client.start("busybox:1")


def test_only_the_old_pods_of_other_checks_are_removed(start_gateway, namespace):
    gateway = start_gateway()
    eventually(lambda: len(check_pods(namespace)) == 2)
    gateway.process.kill()
    recent = {pod["metadata"]["name"] for pod in check_pods(namespace)}

    labels = check_pods(namespace)[0]["metadata"]["labels"] | {"sandgate/sandbox": "check-0-1"}
    spec = {"containers": [{"name": "sandbox", "image": "busybox:1"}], "restartPolicy": "Never"}
    namespace.create("pods", {"metadata": {"name": OLD_POD, "labels": labels}, "spec": spec})
    start_gateway()
    eventually(lambda: not get(namespace.path(f"pods/{OLD_POD}")))
    assert recent <= {pod["metadata"]["name"] for pod in check_pods(namespace)}


def test_the_policies_can_be_switched_off(connect, namespace):
    client = connect()
    client.start("busybox:1")
    assert namespace.list("networkpolicies") == []
    assert "`network_policy` is false" in limitations(client)
    with pytest.raises(RefusedError, match="network_policy = true"):
        client.start("busybox:1", network=False)
