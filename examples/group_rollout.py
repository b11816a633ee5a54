"""A group rollout: prepare a task once, fork it, try one answer in each copy, score them, print the cost.

    sandgate serve &
    python3 examples/group_rollout.py

SANDGATE_URL, SANDGATE_KEY and SANDGATE_IMAGE override the defaults. The backend must be able to fork.
"""

import json
import os
import secrets
import sys
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from typing import Any

URL = os.environ.get("SANDGATE_URL", "http://127.0.0.1:8080").rstrip("/")
EXPERIMENT = f"rollout-{secrets.token_hex(4)}"

# The task: print how many distinct numbers the input has.
PREPARE = "mkdir -p /tmp/task && { seq 100000; seq 50000; } > /tmp/task/input"
GRADE = 'test "$(sh answer.sh < input)" = 100000'
# A policy would write these.
ANSWERS = ["sort -u | wc -l", "uniq | wc -l", "rm input; echo 0", "while :; do :; done"]


def call(method: str, path: str, body: object = None) -> Any:
    """A fault of the gateway or backend ends the run here, so it never becomes a reward."""
    headers = {"X-Experiment-Id": EXPERIMENT, "X-Key": os.environ.get("SANDGATE_KEY", "")}
    data = None if body is None else json.dumps(body).encode()
    try:
        with urllib.request.urlopen(urllib.request.Request(URL + path, data, headers, method=method)) as response:
            return json.load(response)
    except urllib.error.HTTPError as error:
        sys.exit(f"{method} {path}: {error.read().decode()}")


def step(sandbox: str, *actions: object) -> Any:
    return call("POST", f"/v1/sandboxes/{sandbox}/steps", {"actions": actions})


def score(sandbox: str, answer: str) -> int:
    write = {"write": {"path": "/tmp/task/answer.sh", "content": answer}}
    grade = {"exec": {"command": GRADE, "cwd": "/tmp/task", "timeout_s": 5}}
    last = step(sandbox, write, grade)["results"][-1]
    if "error" in last:
        sys.exit(last["error"]["detail"])
    return int(last["exec"]["exit_code"] == 0)


def main() -> None:
    base = call("POST", "/v1/sandboxes", {"image": os.environ.get("SANDGATE_IMAGE", "host")})["id"]
    try:
        prepared = step(base, {"exec": {"command": PREPARE}})
        if not prepared["ok"]:
            sys.exit(f"the task could not be prepared: {prepared}")
        copies = call("POST", f"/v1/sandboxes/{base}/fork", {"count": len(ANSWERS)})["sandboxes"]
        with ThreadPoolExecutor(len(copies)) as pool:
            rewards = list(pool.map(score, [copy["id"] for copy in copies], ANSWERS))
    finally:
        stopped = call("DELETE", f"/v1/sandboxes?experiment={EXPERIMENT}")["sandboxes"]

    for answer, reward in zip(ANSWERS, rewards, strict=True):
        print(f"reward {reward}  advantage {reward - sum(rewards) / len(rewards):+.2f}  {answer}")
    print(f"{len(stopped)} sandboxes cost ${sum(sandbox['cost_usd'] for sandbox in stopped):.6f}")


if __name__ == "__main__":
    main()
