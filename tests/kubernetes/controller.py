"""A stand-in for agent-sandbox's controller, which acts on the real CRD in a real API server.

It has the real one's handling of pods, claims and conditions. Services, expiry and adoption, which the gateway does
not use, are left out. A pod template's annotation `test/name-suffix` makes a pod's name differ from its Sandbox's.
"""

import json
import queue
import threading
import time
from contextlib import suppress
from datetime import UTC, datetime

import httpx

from cluster import SANDBOXES, Namespace, api, get, merge

POD_NAME = "agents.x-k8s.io/pod-name"
NAME_HASH = "agents.x-k8s.io/sandbox-name-hash"


def name_hash(name):
    value = 0x811C9DC5
    for byte in name.encode():
        value = (value ^ byte) * 0x01000193 % 2**32
    return f"{value:08x}"


def child_metadata(sandbox, name, template):
    owner = sandbox["metadata"]
    reference = {"apiVersion": sandbox["apiVersion"], "kind": "Sandbox", "name": owner["name"], "uid": owner["uid"]}
    return {
        "name": name,
        "labels": template.get("labels", {}) | {NAME_HASH: name_hash(owner["name"])},
        "annotations": template.get("annotations", {}),
        "ownerReferences": [reference | {"controller": True, "blockOwnerDeletion": True}],
    }


def ensure_claims(namespace, sandbox):
    """Returns their volumes."""
    volumes = []
    for claim in sandbox["spec"].get("volumeClaimTemplates", []):
        name = f"{claim['metadata']['name']}-{sandbox['metadata']['name']}"
        if not get(namespace.path(f"persistentvolumeclaims/{name}")):
            metadata = child_metadata(sandbox, name, claim["metadata"])
            namespace.create("persistentvolumeclaims", {"metadata": metadata, "spec": claim["spec"]})
        volumes.append({"name": claim["metadata"]["name"], "persistentVolumeClaim": {"claimName": name}})
    return volumes


def create_pod(namespace, sandbox, volumes):
    template = sandbox["spec"]["podTemplate"]
    name = sandbox["metadata"]["name"] + template["metadata"].get("annotations", {}).get("test/name-suffix", "")
    claimed = {volume["name"] for volume in volumes}
    others = [volume for volume in template["spec"].get("volumes", []) if volume["name"] not in claimed]
    spec = template["spec"] | {"volumes": others + volumes}
    return namespace.create("pods", {"metadata": child_metadata(sandbox, name, template["metadata"]), "spec": spec})


def conditions_of(suspended, pod, error):
    """Each as its type, whether it holds, a reason and a message."""
    status = pod["status"] if pod else {}
    pod_ready = any(it["type"] == "Ready" and it["status"] == "True" for it in status.get("conditions", []))
    if error:
        yield "Ready", False, "ReconcilerError", f"Error seen: {error}"
    elif suspended:
        yield "Ready", False, "SandboxSuspended", ""
    elif status.get("phase") in ("Succeeded", "Failed"):
        yield "Ready", False, f"Pod{status['phase']}", ""
    elif pod_ready and status.get("podIPs"):
        yield "Ready", True, "DependenciesReady", ""
    else:
        yield "Ready", False, "DependenciesNotReady", ""

    if not suspended:
        yield "Suspended", False, "NotSuspended", ""
    else:
        yield "Suspended", not pod, "PodTerminating" if pod else "PodTerminated", ""


def report(path, sandbox, conditions):
    before = sandbox.get("status", {}).get("conditions", [])
    since = {(it["type"], it["status"]): it["lastTransitionTime"] for it in before}
    now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    after = [
        {
            "type": kind,
            "status": str(holds),
            "reason": reason,
            "message": message,
            "observedGeneration": sandbox["metadata"]["generation"],
            "lastTransitionTime": since.get((kind, str(holds)), now),
        }
        for kind, holds, reason, message in conditions
    ]
    if after != before:
        merge(f"{path}/status", {"status": {"conditions": after}})


def reconcile(namespace, name):
    """Returns whether it needs no second try."""
    path = namespace.path(f"sandboxes/{name}")
    sandbox = get(path)
    if not sandbox or "deletionTimestamp" in sandbox["metadata"]:
        return True
    suspended = sandbox["spec"].get("operatingMode") == "Suspended"
    annotated = sandbox["metadata"].get("annotations", {}).get(POD_NAME)
    pod, error = get(namespace.path(f"pods/{annotated or name}")), None
    try:
        volumes = ensure_claims(namespace, sandbox)
        if not pod and not suspended:
            pod = create_pod(namespace, sandbox, volumes)
        elif pod and suspended and "deletionTimestamp" not in pod["metadata"]:
            namespace.delete(f"pods/{pod['metadata']['name']}")
    except httpx.HTTPStatusError as refusal:
        error = refusal.response.json()["message"]
    if annotated != (current := pod and pod["metadata"]["name"]):
        merge(path, {"metadata": {"annotations": {POD_NAME: current}}})
    report(path, sandbox, conditions_of(suspended, pod, error))
    return not error


def main():
    work, waiting = queue.Queue(), set()

    def enqueue(key):
        if key not in waiting:
            waiting.add(key)
            work.put(key)

    def watch(url):
        """Starts over after a silence, which replays every object, in case the watch has stalled."""
        while True:
            with suppress(httpx.HTTPError), api.stream("GET", url, timeout=10) as events:
                for line in events.raise_for_status().iter_lines():
                    metadata = json.loads(line)["object"]["metadata"]
                    if "name" in metadata:
                        [owner, *_] = metadata.get("ownerReferences", [metadata])
                        enqueue((metadata["namespace"], owner["name"]))
            time.sleep(0.5)

    for url in (f"{SANDBOXES}/sandboxes?watch=1", f"/api/v1/pods?watch=1&labelSelector={NAME_HASH}"):
        threading.Thread(target=watch, args=[url], daemon=True).start()
    while True:
        key, settled = work.get(), False
        waiting.discard(key)
        with suppress(httpx.HTTPError):
            settled = reconcile(Namespace(key[0]), key[1])
        if not settled:
            threading.Timer(0.5, enqueue, [key]).start()


if __name__ == "__main__":
    main()
