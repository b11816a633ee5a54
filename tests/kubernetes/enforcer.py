"""Enforces one namespace's NetworkPolicies with nftables, in place of a network plugin.

It polls, so it applies a policy a moment after a pod starts, as some real plugins do. It supports IPv4, `matchLabels`
and numbered ports. Of ingress it supports only the denial of everything.
"""

import threading
from contextlib import contextmanager

from cluster import get, run


@contextmanager
def enforcing(namespace, delay_s=0.2):
    """Enforces the policies until the block ends. Gives a function that returns once the rules are up to date."""
    table, lock, done = f"ip {namespace.name}", threading.Lock(), threading.Event()

    def update():
        with lock:
            body = "\n".join(["ct state established,related accept", *rules(namespace)])
            # Both hooks come after kube-proxy has replaced a Service's address with an endpoint's.
            chains = "".join(
                f"chain {hook} {{ type filter hook {hook} priority 0\n{body}\n}}\n" for hook in ("input", "forward")
            )
            run("nft", "--file=-", stdin=f"add table {table}\nflush table {table}\ntable {table} {{\n{chains}}}\n")

    def poll():
        while not done.wait(delay_s):
            update()

    update()
    thread = threading.Thread(target=poll)
    thread.start()
    try:
        yield update
    finally:
        done.set()
        thread.join()
        run("nft", f"delete table {table}")


def rules(namespace):
    policies = [policy["spec"] for policy in namespace.list("networkpolicies")]
    ingress, egress = [], []
    for address, pod in addressed_pods(namespace.path("pods")):
        selecting = [policy for policy in policies if matches(policy["podSelector"], pod)]
        kinds = {kind for policy in selecting for kind in policy["policyTypes"]}
        if "Ingress" in kinds:
            ingress.append(f"ip daddr {address} drop")
        if "Egress" in kinds:
            egress += [
                f"ip saddr {address} {destination} {port} accept"
                for policy in selecting
                for rule in policy.get("egress", [])
                for destination in destinations(rule, namespace)
                for port in ports(rule)
            ]
            egress.append(f"ip saddr {address} drop")
    return ingress + egress


def destinations(rule, namespace):
    if "to" not in rule:
        yield ""
    for peer in rule.get("to", []):
        if block := peer.get("ipBlock"):
            yield " ".join([f"ip daddr {block['cidr']}", *(f"ip daddr != {it}" for it in block.get("except", []))])
            continue
        names = [namespace.name]
        if "namespaceSelector" in peer:
            every = get("/api/v1/namespaces")["items"]
            names = [it["metadata"]["name"] for it in every if matches(peer["namespaceSelector"], it)]
        for name in names:
            pods = addressed_pods(f"/api/v1/namespaces/{name}/pods")
            yield from (f"ip daddr {address}" for address, pod in pods if matches(peer.get("podSelector", {}), pod))


def ports(rule):
    return [f"{port['protocol'].lower()} dport {port['port']}" for port in rule.get("ports", [])] or [""]


def addressed_pods(path):
    """Leaves out pods that are ending, because another pod may already have their address."""
    live = [pod for pod in get(f"{path}?fieldSelector=status.phase=Running")["items"] if "podIP" in pod["status"]]
    return [(pod["status"]["podIP"], pod) for pod in live if "deletionTimestamp" not in pod["metadata"]]


def matches(selector, resource):
    return selector.get("matchLabels", {}).items() <= resource["metadata"].get("labels", {}).items()
