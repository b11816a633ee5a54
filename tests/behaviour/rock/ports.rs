//! The HTTP proxy's ways of naming a port. `tests/sdk` has the WebSocket routes.

use reqwest::Method;
use sandgate_harness::{Gateway, Reply, json};

use super::{Enveloped, ROCK, Rock, assert_has};

/// Returns once its servers listen. Each replies with its port and what it was asked.
const SERVERS: &str = r#"
import http.server, os, threading
class Echo(http.server.BaseHTTPRequestHandler):
    def do_PUT(self):
        body = self.rfile.read(int(self.headers["Content-Length"])).decode()
        self.send_response(201)
        self.end_headers()
        seen = f"{self.server.server_port} {self.path} {body} {self.headers['X-ROCK-Target-Port']}"
        self.wfile.write(seen.encode())
servers = [http.server.HTTPServer(("127.0.0.1", port), Echo) for port in (8080, 8006, 9000)]
if not os.fork():
    for server in servers:
        threading.Thread(target=server.serve_forever).start()
"#;

#[tokio::test]
async fn the_port_comes_from_one_place_and_does_not_reach_the_server() {
    let gateway = Gateway::start().await;
    let sandbox = Rock::start(&gateway).await;
    let started = sandbox.call("execute", json!({"command": ["python3", "-c", SERVERS]})).await;
    assert_eq!(started.result()["exit_code"], 0, "{started:?}");
    let put = async |route: &str, header: Option<&str>| {
        let path = format!("{ROCK}/sandboxes/{}/{route}", sandbox.0.id);
        let request = gateway.request(Method::PUT, &path).body("hi");
        Reply::to(
            header
                .iter()
                .fold(request, |request, port| request.header("x-rock-target-port", *port)),
        )
        .await
    };

    for (route, header, seen) in [
        ("proxy", None, "8080 /"),
        ("proxy/a%2Fb/?c=d%20e", None, "8080 /a%2Fb/?c=d%20e"),
        ("proxy/port/9000", None, "9000 /"),
        ("proxy/port/9000/a?b", None, "9000 /a?b"),
        ("proxy/a", Some("9000"), "9000 /a"),
        ("proxy/a?b=1&rock_target_port=9000&c=2", None, "9000 /a?b=1&c=2"),
        ("vnc/vnc.html", None, "8006 /vnc.html"),
    ] {
        let reply = put(route, header).await;
        assert_eq!((reply.status, reply.text()), (201, format!("{seen} hi None")));
    }
    assert_has(
        put("proxy/port/9000/", Some("9000")).await.problem(400, "invalid_request"),
        "only once",
    );
    assert_has(
        put("proxy/?rock_target_port=70000", None).await.problem(400, "invalid_request"),
        "70000",
    );
    put("proxy/port/9001/", None).await.problem(502, "port_closed");
}
