"""A proxy between the gateway and the API server that is slow, or that closes idle connections."""

import os
import select
import socket
import socketserver
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from cluster import NODE_IP

# How long a session rests, and then how long its command is silent.
IDLE_S = int(os.environ.get("SANDGATE_TEST_IDLE_S", "20"))


class Relay(socketserver.BaseRequestHandler):
    def handle(self):
        with suppress(OSError), socket.create_connection((NODE_IP, 6443)) as api_server:
            self.last_byte = time.monotonic()
            threading.Thread(target=self.carry, args=[self.request, api_server], daemon=True).start()
            self.carry(api_server, self.request)

    def carry(self, source, target):
        with suppress(OSError, ValueError):
            while time.monotonic() - self.last_byte < self.server.idle_limit_s:
                if select.select([source], [], [], 0.2)[0]:
                    if not (chunk := source.recv(16_384)):
                        target.shutdown(socket.SHUT_WR)
                        return
                    self.last_byte = time.monotonic()
                    target.sendall(chunk)
                    time.sleep(len(chunk) / self.server.bytes_per_second)
            source.shutdown(socket.SHUT_RDWR)


@pytest.fixture
def relay():
    """Starts one, and gives its port."""

    def start(bytes_per_second=float("inf"), idle_limit_s=float("inf")):
        server = socketserver.ThreadingTCPServer((NODE_IP, 0), Relay)
        server.daemon_threads, server.bytes_per_second, server.idle_limit_s = True, bytes_per_second, idle_limit_s
        threading.Thread(target=server.serve_forever, daemon=True).start()
        servers.append(server)
        return server.server_address[1]

    servers = []
    yield start
    for server in servers:
        server.shutdown()


def test_long_output_over_a_throttled_link_is_never_cut_short(relay, connect):
    sandbox = connect(port=relay(bytes_per_second=4_000_000)).start()
    expected = "\n".join(map(str, range(1, 300_001)))
    whole = [sandbox.sh("seq 1 300000") == expected for _ in range(20)]
    assert all(whole)


def test_a_session_and_a_silent_command_outlast_a_proxy_that_closes_idle_connections(relay, connect):
    def wait_twice(client):
        client.http.timeout = IDLE_S + 180
        sandbox = client.start(idle_timeout_s=3 * IDLE_S + 180)
        sandbox.sh("A=1", session="main")
        time.sleep(IDLE_S)
        first_link = links(sandbox)
        output = sandbox.sh(f"echo >>/runs; sleep {IDLE_S}; echo $A", session="main", timeout_s=IDLE_S + 120)
        return output, sandbox.sh("wc -l </runs"), links(sandbox) != first_link

    # The link's pings, 15 s apart, keep the first proxy from closing it. The second closes it again and again.
    clients = [connect(port=relay(idle_limit_s=limit_s)) for limit_s in (0.9 * IDLE_S, 6)]
    with ThreadPoolExecutor() as threads:
        patient, hasty = threads.map(wait_twice, clients)
    assert patient[:2] == ("1", "1")
    assert hasty == ("1", "1", True)


def links(sandbox):
    """The processes in the pod that carry a link."""
    return sandbox.sh("pgrep -fx '/proc/1/exe connect'").split()
