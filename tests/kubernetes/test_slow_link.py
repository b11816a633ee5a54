"""Output that is still on its way when its command exits arrives whole."""

import socket
import socketserver
import threading
import time
from contextlib import suppress

import pytest

from cluster import NODE_IP

BYTES_PER_SECOND = 4_000_000


def trickle(source, target):
    with suppress(OSError):
        while chunk := source.recv(16_384):
            target.sendall(chunk)
            time.sleep(len(chunk) / BYTES_PER_SECOND)
        target.shutdown(socket.SHUT_WR)


class Relay(socketserver.BaseRequestHandler):
    def handle(self):
        with socket.create_connection((NODE_IP, 6443)) as api_server:
            threading.Thread(target=trickle, args=[self.request, api_server], daemon=True).start()
            trickle(api_server, self.request)


@pytest.fixture
def throttled_port():
    relay = socketserver.ThreadingTCPServer((NODE_IP, 0), Relay)
    relay.daemon_threads = True
    threading.Thread(target=relay.serve_forever, daemon=True).start()
    yield relay.server_address[1]
    relay.shutdown()


def test_long_output_over_a_throttled_link_is_never_cut_short(throttled_port, connect):
    sandbox = connect(port=throttled_port).start()
    expected = "\n".join(map(str, range(1, 300_001)))
    whole = [sandbox.sh("seq 1 300000") == expected for _ in range(20)]
    assert all(whole)
