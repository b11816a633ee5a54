"""A gateway whose architecture is not that of the nodes."""

import json
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import pytest

from conftest import EXECUTABLE


class ForeignCluster(BaseHTTPRequestHandler):
    """An API server with one s390x node and nothing else. A real kubelet would undo such a label."""

    def do_GET(self):
        url = urlsplit(self.path)
        matches = url.path == "/api/v1/nodes" and parse_qs(url.query)["labelSelector"] == ["kubernetes.io/arch"]
        node = {"metadata": {"name": "node", "labels": {"kubernetes.io/arch": "s390x"}}}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"metadata": {}, "items": [node] if matches else []}).encode())


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        ("", 'set `template.spec.nodeSelector."kubernetes.io/arch" = "s390x"`'),
        ('template.spec.nodeSelector."kubernetes.io/arch" = "s390x"', "Set `agent_image`"),
    ],
)
def test_the_gateway_refuses_to_start_and_names_the_remedy(tmp_path, settings, remedy):
    with ThreadingHTTPServer(("127.0.0.1", 0), ForeignCluster) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        kubeconfig = {
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test"}}],
            "clusters": [{"name": "test", "cluster": {"server": f"http://127.0.0.1:{server.server_port}"}}],
        }
        (tmp_path / "kubeconfig").write_text(json.dumps(kubeconfig))
        config = tmp_path / "sandgate.toml"
        config.write_text(f'[backends.cluster]\nkind = "kubernetes"\nkubeconfig = "{tmp_path}/kubeconfig"\n{settings}')
        argv = [EXECUTABLE, "serve", "--listen=127.0.0.1:0", "--config", config, "--data-dir", tmp_path / "data"]
        served = subprocess.run(argv, capture_output=True, text=True, timeout=60)
        server.shutdown()

    assert served.returncode != 0
    assert remedy in served.stderr
