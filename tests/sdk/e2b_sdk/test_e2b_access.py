"""Keys, tokens and ports."""

import os
import shutil
import subprocess
from pathlib import Path

import httpx
import pytest
import websockets
from e2b import AuthenticationException, Sandbox, SandboxException, SandboxNotFoundException, Template
from websockets.sync.client import connect

from gateway import serve

SERVER = """
from http.server import BaseHTTPRequestHandler, HTTPServer
class Echo(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(f"{self.path}\\n{self.headers}".encode())
server = HTTPServer(("127.0.0.1", 3000), Echo)
print("listening", flush=True)
server.serve_forever()
"""
WEBSOCKET_SERVER = """
import sys
sys.path.insert(0, "websockets.zip")
from websockets.sync.server import serve
server = serve(lambda peer: [peer.send(message) for message in peer], "127.0.0.1", 3000)
print("listening", flush=True)
server.serve_forever()
"""


def listen(sandbox, program=SERVER):
    sandbox.files.write("server.py", program)
    server = sandbox.commands.run("python3 server.py", background=True)
    assert next(iter(server))[0].startswith("listening")


def visit(gateway, sandbox, path="/", port=3000, **headers):
    """What a request to the sandbox's host name becomes once DNS has led it to the gateway."""
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return httpx.get(gateway.url + path, headers={"Host": sandbox.get_host(port), **headers})


def test_a_port_is_reached_by_host_name_and_by_header(gateway, sandbox):
    listen(sandbox)
    assert sandbox.get_host(3000) == f"3000-{sandbox.sandbox_id}.localhost:{httpx.URL(gateway.url).port}"
    for path in ("/", "/page?a=1", "/health", "/files", "/v1/sandboxes"):
        assert visit(gateway, sandbox, path).text.splitlines()[0] == path
    by_header = httpx.get(
        f"{gateway.url}/a", headers={"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": "3000"}
    )
    assert by_header.text.splitlines()[0] == "/a"

    closed = visit(gateway, sandbox, port=3001)
    assert closed.status_code == 502
    assert "port is not open" in closed.json()["message"]


def test_a_private_port_needs_its_own_traffic_token(gateway, create, sandbox):
    private = create(network={"allow_public_traffic": False})
    listen(private)
    for wrong in ("", sandbox.traffic_access_token, private._envd_access_token):
        assert visit(gateway, private, e2b_traffic_access_token=wrong).status_code == 403
    seen = visit(gateway, private, e2b_traffic_access_token=private.traffic_access_token)
    assert seen.status_code == 200
    assert private.traffic_access_token not in seen.text


def test_a_websocket_reaches_a_private_port(gateway, create, tmp_path):
    private = create(network={"allow_public_traffic": False})
    library = shutil.make_archive(tmp_path / "library", "zip", Path(websockets.__file__).parents[1], "websockets")
    private.files.write("websockets.zip", Path(library).read_bytes())
    listen(private, WEBSOCKET_SERVER)

    headers = {"E2b-Sandbox-Id": private.sandbox_id, "E2b-Sandbox-Port": "3000"}
    url = gateway.url.replace("http", "ws", 1)
    with pytest.raises(websockets.InvalidStatus, match="403"), connect(url, additional_headers=headers):
        pass
    headers["E2b-Traffic-Access-Token"] = private.traffic_access_token
    with connect(url, additional_headers=headers) as peer:
        peer.send(message := os.urandom(200_000))
        assert peer.recv() == message


def test_a_sandbox_from_another_dialect_has_no_public_port(gateway, image):
    made = gateway.api("POST", "/v1/sandboxes", {"image": image})
    with Sandbox.connect(made["id"]) as sandbox:
        listen(sandbox)
        assert visit(gateway, sandbox).status_code == 403


def test_a_token_opens_its_own_sandbox_alone_and_is_not_stored(gateway, create, sandbox):
    def read(token):
        headers = {"E2b-Sandbox-Id": sandbox.sandbox_id, "X-Access-Token": token}
        return httpx.get(f"{gateway.url}/files?path=/etc/passwd", headers=headers).status_code

    tokens = [sandbox._envd_access_token, create()._envd_access_token, sandbox.traffic_access_token, ""]
    assert [read(token) for token in tokens] == [200, 401, 401, 401]
    assert tokens[0] not in subprocess.check_output(["pg_dump", gateway.database_url], text=True)


@pytest.fixture
def keyed(gateway, backend, image, monkeypatch):
    """A gateway of its own, with the keys `red` and `blue`."""
    config = f'backends.{backend}.kind = "{backend}"\nimages.base = "{image}"'
    with serve(gateway.executable, config) as own:
        for name in ("E2B_API_URL", "E2B_SANDBOX_URL"):
            monkeypatch.setenv(name, own.url)

        def keys(*words):
            environment = {**os.environ, "DATABASE_URL": own.database_url}
            return subprocess.check_output([own.executable, "keys", *words], text=True, env=environment).strip()

        own.key = keys("create", "root", "--admin")
        yield own, keys


def test_keys_keep_tenants_apart(keyed, eventually):
    own, keys = keyed
    red, blue = keys("create", "red"), keys("create", "blue")
    eventually(lambda: is_known(own, blue))
    with pytest.raises(AuthenticationException):
        Sandbox.create()

    Template.build(Template().from_template("base"), "reds", api_key=red)
    sandbox = Sandbox.create("reds", api_key=red)
    with pytest.raises(SandboxException, match="404"):
        Sandbox.create("reds", api_key=blue)
    with pytest.raises(SandboxNotFoundException):
        Sandbox.connect(sandbox.sandbox_id, api_key=blue)
    assert Sandbox.list(api_key=blue).next_items() == []
    assert Sandbox.kill(sandbox.sandbox_id, api_key=blue) is False
    assert not is_known(own, sandbox._envd_access_token)

    listen(sandbox)
    assert visit(own, sandbox).status_code == 403
    seen = visit(own, sandbox, e2b_traffic_access_token=sandbox.traffic_access_token, x_api_key=red)
    assert seen.status_code == 200
    assert red not in seen.text

    keys("revoke", "red")
    eventually(lambda: not is_known(own, red))
    with pytest.raises(AuthenticationException):
        sandbox.commands.run("true")


def is_known(gateway, key):
    """False too while the gateway has yet to notice that keys are on."""
    statuses = [
        httpx.get(f"{gateway.url}/v2/sandboxes", headers={"X-API-Key": each}).status_code for each in (key, "x")
    ]
    return statuses == [200, 401]
