"""A caller of the gateway's `/v1` routes."""

import httpx

from cluster import eventually, run


class RefusedError(Exception):
    def __init__(self, problem):
        super().__init__(problem["detail"])
        self.code = problem["code"]


class Client:
    def __init__(self, url, key=None):
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.http = httpx.Client(base_url=url, headers=headers, timeout=180)

    def call(self, method, path, body=None):
        response = self.http.request(method, path, json=body)
        if response.is_error:
            raise RefusedError(response.json())
        return response.json() if response.content else None

    def start(self, image="python:3.11", **fields):
        body = {"image": image, "cpus": 1, "memory": "512Mi"} | fields
        return Sandbox(self, self.call("POST", "/v1/sandboxes", body)["id"])


class Sandbox:
    def __init__(self, client, sandbox_id):
        self.client, self.id, self.path = client, sandbox_id, f"/v1/sandboxes/{sandbox_id}"

    def get(self):
        return self.client.call("GET", self.path)

    def post(self, action, body=None):
        return self.client.call("POST", f"{self.path}/{action}", body)

    def stop(self):
        self.client.call("DELETE", self.path)

    def sh(self, command, **fields):
        """The output of a command that must succeed."""
        result = self.post("exec", {"command": command, "timeout_s": 150} | fields)
        assert result["exit_code"] == 0, result
        return result["stdout"].strip()


def keys(gateway, *names):
    """A client for each name. The first is an admin."""
    create = gateway.executable, "keys", "create", "--database-url", gateway.database_url
    secrets = [run(*create, name, *(["--admin"] if name == names[0] else [])).strip() for name in names]
    clients = [Client(gateway.url, secret) for secret in secrets]
    eventually(lambda: httpx.get(f"{gateway.url}/v1/backends").is_error)
    eventually(lambda: clients[-1].http.get("/v1/backends").is_success)
    return clients
