"""Holds one GEM environment inside a sandbox. Arguments: the port, and the environment's id.

It exits once a child of it serves the environment. Each connection to that child carries one line of JSON, which
names a call, and gets `{"ok": ...}` or `{"error": ...}` back.
"""

import json
import os
import socket
import sys
import traceback
from typing import Any

import gem
from gem.envs.registration import ENV_REGISTRY


def answer(env: Any, request: dict[str, Any]) -> dict[str, Any]:
    if request["call"] == "list":
        return {"env_id": list(ENV_REGISTRY)}
    if request["call"] == "reset":
        observation, info = env.reset(seed=request["seed"])
        return {"observation": observation, "info": info}
    observation, reward, terminated, truncated, info = env.step(request["action"])
    ending = {"reward": float(reward), "terminated": bool(terminated), "truncated": bool(truncated)}
    return {"observation": observation, "info": info, **ending}


def plain(value: Any) -> Any:
    """NumPy's arrays and numbers, and whatever else JSON has no form for."""
    return value.tolist() if hasattr(value, "tolist") else str(value)


def serve(listener: socket.socket, env: Any) -> None:
    while True:
        try:
            with listener.accept()[0] as connection, connection.makefile("rb") as lines:
                try:
                    reply = json.dumps({"ok": answer(env, json.loads(lines.readline()))}, default=plain)
                except Exception as error:
                    reply = json.dumps({"error": f"{type(error).__name__}: {error}"})
                connection.sendall(reply.encode())
        except OSError:
            traceback.print_exc()


def main(port: str, env_id: str) -> None:
    # Create the environment in the child, because a fork would lose any threads that it starts.
    ready, announce = os.pipe()
    if os.fork():
        os.close(announce)
        sys.exit(0 if os.read(ready, 1) else 1)
    env = gem.make(env_id)
    listener = socket.create_server(("127.0.0.1", int(port)))
    os.write(announce, b"1")
    serve(listener, env)


main(*sys.argv[1:])
