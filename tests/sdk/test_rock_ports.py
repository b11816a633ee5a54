"""ROCK's WebSocket routes, through a real WebSocket client and server."""

import os
import shutil
from pathlib import Path

import pytest
import websockets
from rock.actions import Command
from rock.sdk.sandbox.client import Sandbox
from rock.sdk.sandbox.config import SandboxConfig
from websockets.asyncio.client import connect

pytestmark = pytest.mark.anyio

# Returns once its servers listen: WebSocket on 8080 and 8006, and a TCP echo on 7000.
SERVERS = """
import os, socket, sys, threading
sys.path.insert(0, "/tmp/websockets.zip")
from websockets.sync.server import serve

def greet(peer):
    peer.send(f"{peer.local_address[1]} {peer.request.path}")
    for message in peer:
        peer.send(message)

listeners = [socket.create_server(("127.0.0.1", port)) for port in (8080, 8006, 7000)]
if os.fork():
    sys.exit()
for listener in listeners[:2]:
    choose = lambda peer, offered: offered[-1] if offered else None
    threading.Thread(target=serve(greet, sock=listener, select_subprotocol=choose).serve_forever).start()
while True:
    with listeners[2].accept()[0] as peer:
        while (data := peer.recv(65536)) and data != b"bye":
            peer.sendall(data)
"""


@pytest.fixture(scope="module")
async def base(gateway, image, tmp_path_factory):
    """The WebSocket address of a sandbox in which the servers run."""
    sandbox = Sandbox(SandboxConfig(base_url=gateway.url, image=image, cpus=0.5, memory="512m"))
    await sandbox.start()
    site_packages = Path(websockets.__file__).parents[1]
    library = shutil.make_archive(tmp_path_factory.mktemp("zip") / "websockets", "zip", site_packages, "websockets")
    assert (await sandbox.upload_by_path(library, "/tmp/websockets.zip")).success
    started = await sandbox.execute(Command(command=["python3", "-c", SERVERS]))
    assert started.exit_code == 0, started.stderr
    yield f"{sandbox.url}/sandboxes/{sandbox.sandbox_id}".replace("http", "ws", 1)
    await sandbox.stop()


@pytest.mark.parametrize(
    ("route", "greeting"),
    [
        ("proxy/chat?room=1", "8080 /chat?room=1"),
        ("proxy/port/8006/chat", "8006 /chat"),
        ("proxy/chat?rock_target_port=8006&room=1", "8006 /chat?room=1"),
        ("vnc/websockify", "8006 /websockify"),
    ],
)
async def test_the_proxy_passes_frames_and_subprotocols(base, route, greeting):
    async with connect(f"{base}/{route}", subprotocols=["text", "binary"]) as peer:
        assert peer.subprotocol == "binary"
        assert await peer.recv() == greeting
        for message in ["héllo", os.urandom(200_000)]:
            await peer.send(message)
            assert await peer.recv() == message


async def test_portforward_carries_raw_tcp_until_the_server_hangs_up(base):
    async with connect(f"{base}/portforward?port=7000") as peer:
        sent, received = os.urandom(300_000), b""
        await peer.send(sent)
        while len(received) < len(sent):
            received += await peer.recv()
        assert received == sent

        await peer.send(b"bye")
        with pytest.raises(websockets.ConnectionClosedOK):
            await peer.recv()


@pytest.mark.parametrize(("port", "code"), [(22, 1008), (7001, 1011)])
async def test_portforward_closes_with_rocks_codes(base, port, code):
    async with connect(f"{base}/portforward?port={port}") as peer:
        await peer.wait_closed()
        assert peer.close_code == code
        assert str(port) in peer.close_reason
