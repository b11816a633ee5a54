"""A gateway whose environment names an HTTP proxy."""

import select
import socket
import threading
from base64 import b64encode
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from cluster import NODE_IP


class Tunnel(BaseHTTPRequestHandler):
    """Records each CONNECT, and joins it to the test cluster's API server."""

    def do_CONNECT(self):
        self.server.requests.add((self.path, self.headers["Proxy-Authorization"]))
        with socket.create_connection((NODE_IP, 6443)) as upstream, suppress(ConnectionError):
            self.send_response(200)
            self.end_headers()
            peers = {self.connection: upstream, upstream: self.connection}
            while True:
                for source in select.select(list(peers), [], [])[0]:
                    if not (data := source.recv(1 << 16)):
                        return
                    peers[source].sendall(data)


@pytest.mark.parametrize("exempt", [False, True])
def test_the_api_server_is_reached_through_the_proxy_unless_it_is_exempt(connect, monkeypatch, exempt):
    with ThreadingHTTPServer(("127.0.0.1", 0), Tunnel) as proxy:
        proxy.requests = set()
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        for spell in (str.upper, str.lower):
            monkeypatch.setenv(spell("HTTPS_PROXY"), f"http://team:p%40ss@127.0.0.1:{proxy.server_port}")
            monkeypatch.setenv(spell("NO_PROXY"), "127.0.0.1,.svc" + (f",{NODE_IP}" if exempt else ""))
        assert connect().start("busybox:1").sh("echo through") == "through"
        proxy.shutdown()

    expected = (f"{NODE_IP}:6443", f"Basic {b64encode(b'team:p@ss').decode()}")
    assert proxy.requests == (set() if exempt else {expected})
