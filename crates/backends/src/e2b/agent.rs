//! Getting the agent into a sandbox through envd, and a link to it through E2B's proxy.

use std::{io::Write, sync::LazyLock};

use bytes::Bytes;
use flate2::{Compression, write::GzEncoder};
use futures::TryStreamExt;
use reqwest::{Method, RequestBuilder, StatusCode, header};
use sandgate_link::websocket;
use serde_json::{Value, json};
use tokio::io::AsyncReadExt;
use tokio_tungstenite::{
    WebSocketStream,
    tungstenite::{handshake::client::generate_key, protocol::Role},
};
use tokio_util::io::StreamReader;

use super::{
    access::Access,
    http::{self, Endpoint, Fault, send},
};
use crate::{AGENT, BackendError, error::Result};

const ENVD_PORT: u16 = 49983;
const AGENT_PORT: u16 = 49970;
/// Not under `/tmp`, where envd cannot overwrite a file.
const STATE_DIR: &str = "/.sandgate-e2b";
/// Of all that the agent's start prints.
const MAX_START_OUTPUT: u64 = 1 << 20;

static PACKED_AGENT: LazyLock<Bytes> = LazyLock::new(|| {
    let mut packer = GzEncoder::new(Vec::new(), Compression::default());
    packer.write_all(AGENT).and_then(|()| packer.finish()).expect("writing to memory works").into()
});

/// E2B's way in to every sandbox.
pub(super) struct Proxy(pub Endpoint);

pub(super) type Socket = WebSocketStream<reqwest::Upgraded>;

impl Proxy {
    /// Starts an agent if none answers: the sandbox is new, or its workload has killed the old one.
    pub(super) async fn dial(&self, access: &Access) -> Result<Socket> {
        match self.open_socket(access).await {
            // E2B's words for a port that nothing listens on, and the agent's refusal of the secret.
            Err(Fault { status, error })
                if error.message.contains("port is not open")
                    || status == Some(StatusCode::UNAUTHORIZED) =>
            {
                self.launch(access).await?;
                Ok(self.open_socket(access).await?)
            }
            other => Ok(other?),
        }
    }

    /// An agent that runs already, as in a copy of a sandbox, is kept and gets this sandbox's secret.
    pub(super) async fn launch(&self, access: &Access) -> Result<()> {
        // Under a fresh name, since a program that runs cannot be written to.
        let uploaded = format!("{STATE_DIR}/agent-{:08x}", rand::random::<u32>());
        let packed = tokio::task::spawn_blocking(|| PACKED_AGENT.clone())
            .await
            .map_err(BackendError::permanent)?;
        let upload = self
            .envd(access, &["files"])
            .query(&[("path", uploaded.as_str()), ("username", "root")])
            .header(header::CONTENT_TYPE, "application/octet-stream")
            .header(header::CONTENT_ENCODING, "gzip");
        send(upload.body(packed)).await?;

        let args =
            ["-c", include_str!("launch.sh"), "sh", STATE_DIR, &uploaded, &AGENT_PORT.to_string()];
        let process = json!({"cmd": "/bin/sh", "args": args, "envs": {"SANDGATE_SECRET": access.agent_secret()}});
        let message = json!({"process": process, "stdin": false}).to_string();
        // Without `Connect-Timeout-Ms` the process has no deadline, and it outlives this request.
        let start = self
            .envd(access, &["process.Process", "Start"])
            .basic_auth("root", None::<&str>)
            .header(header::CONTENT_TYPE, "application/connect+json")
            .header("connect-protocol-version", "1")
            .body([&[0][..], &(message.len() as u32).to_be_bytes(), message.as_bytes()].concat());
        await_listening(send(start).await?).await
    }

    async fn open_socket(&self, access: &Access) -> Result<Socket, Fault> {
        // Not `/ws`, which E2B throttles for all sandboxes together.
        let request = self
            .request(access, AGENT_PORT, Method::GET, &["link"])
            .header("e2b-traffic-access-token", &access.traffic_token)
            .header(websocket::SECRET_HEADER, access.agent_secret())
            .header(header::CONNECTION, "Upgrade")
            .header(header::UPGRADE, "websocket")
            .header(header::SEC_WEBSOCKET_VERSION, "13")
            .header(header::SEC_WEBSOCKET_KEY, generate_key());
        let upgraded = send(request).await?.upgrade().await.map_err(http::unanswered)?;
        Ok(WebSocketStream::from_raw_socket(upgraded, Role::Client, Some(websocket::config()))
            .await)
    }

    fn envd(&self, access: &Access, path: &[&str]) -> RequestBuilder {
        let request = self.request(access, ENVD_PORT, Method::POST, path);
        request.header("x-access-token", &access.envd_token).timeout(http::REQUEST_TIMEOUT)
    }

    fn request(&self, access: &Access, port: u16, method: Method, path: &[&str]) -> RequestBuilder {
        self.0
            .request(method, path)
            .header("e2b-sandbox-id", &access.id)
            .header("e2b-sandbox-port", port)
    }
}

/// Reads the events of the agent's start, each a flag byte, a length and JSON, until it is clear how it went.
async fn await_listening(response: reqwest::Response) -> Result<()> {
    use base64::prelude::{BASE64_STANDARD, Engine};

    let mut frames = StreamReader::new(response.bytes_stream().map_err(std::io::Error::other))
        .take(MAX_START_OUTPUT);
    let mut next_frame = async || -> std::io::Result<Value> {
        let (_flags, length) = (frames.read_u8().await?, frames.read_u32().await?);
        let mut json = Vec::new();
        (&mut frames).take(length.into()).read_to_end(&mut json).await?;
        Ok(serde_json::from_slice(&json)?)
    };
    let mut complaint = Vec::new();
    loop {
        let broken = |cause| {
            BackendError::undetermined(format_args!("the agent's start broke off: {cause}"))
        };
        let frame = next_frame().await.map_err(broken)?;
        let (data, end) = (&frame["event"]["data"], &frame["event"]["end"]);
        complaint.extend(
            BASE64_STANDARD.decode(data["stderr"].as_str().unwrap_or_default()).unwrap_or_default(),
        );
        complaint.extend(frame["error"]["message"].as_str().unwrap_or_default().bytes());
        // An exit status of 0 is left out, and means that an agent had the port already.
        if data["stdout"].is_string()
            || (end.is_object() && end["exitCode"].as_i64().unwrap_or(0) == 0)
        {
            return Ok(());
        }
        if end.is_object() || frame["event"].is_null() {
            let complaint = String::from_utf8_lossy(&complaint);
            return Err(BackendError::permanent(format_args!(
                "the agent did not start: {:.500}",
                complaint.trim()
            )));
        }
    }
}
