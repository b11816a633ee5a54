//! Installs the sandbox agent through envd, and connects to it through E2B's proxy.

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
    http::{self, Endpoint, RequestError, send},
    tokens::SandboxTokens,
};
use crate::{AGENT, BackendError, error::Result};

const ENVD_PORT: u16 = 49983;
const AGENT_PORT: u16 = 49970;
/// The sandbox agent's folder. It is not under `/tmp`, because envd cannot overwrite files there.
const STATE_DIR: &str = "/.sandgate-e2b";
/// The most output that is read while the sandbox agent starts.
const MAX_START_OUTPUT: u64 = 1 << 20;

static COMPRESSED_AGENT: LazyLock<Bytes> = LazyLock::new(|| {
    let mut packer = GzEncoder::new(Vec::new(), Compression::default());
    packer.write_all(AGENT).and_then(|()| packer.finish()).expect("writing to memory works").into()
});

/// E2B's proxy, through which every sandbox is reached.
pub(super) struct Proxy(pub Endpoint);

pub(super) type Socket = WebSocketStream<reqwest::Upgraded>;

impl Proxy {
    /// Connects to the sandbox agent. If none answers, because the sandbox is new or its workload
    /// killed the agent, starts a new agent first.
    pub(super) async fn dial(&self, tokens: &SandboxTokens) -> Result<Socket> {
        match self.open_socket(tokens).await {
            // E2B reports a closed port only in the message's text. A 401 means that the sandbox
            // agent rejected the secret.
            Err(RequestError { status, error })
                if error.message.contains("port is not open")
                    || status == Some(StatusCode::UNAUTHORIZED) =>
            {
                self.launch(tokens).await?;
                Ok(self.open_socket(tokens).await?)
            }
            other => Ok(other?),
        }
    }

    /// Uploads and starts the sandbox agent. If an agent is already running, as in a sandbox
    /// started from a snapshot, that agent is kept and is given this sandbox's secret.
    pub(super) async fn launch(&self, tokens: &SandboxTokens) -> Result<()> {
        // Upload under a new name, because a running executable cannot be overwritten.
        let uploaded = format!("{STATE_DIR}/agent-{:08x}", rand::random::<u32>());
        let packed = tokio::task::spawn_blocking(|| COMPRESSED_AGENT.clone())
            .await
            .map_err(BackendError::permanent)?;
        let upload = self
            .envd(tokens, &["files"])
            .query(&[("path", uploaded.as_str()), ("username", "root")])
            .header(header::CONTENT_TYPE, "application/octet-stream")
            .header(header::CONTENT_ENCODING, "gzip");
        send(upload.body(packed)).await?;

        let args =
            ["-c", include_str!("launch.sh"), "sh", STATE_DIR, &uploaded, &AGENT_PORT.to_string()];
        let process = json!({"cmd": "/bin/sh", "args": args, "envs": {"SANDGATE_SECRET": tokens.agent_secret()}});
        let message = json!({"process": process, "stdin": false}).to_string();
        // Without `Connect-Timeout-Ms` the process has no deadline, and it outlives this request.
        let start = self
            .envd(tokens, &["process.Process", "Start"])
            .basic_auth("root", None::<&str>)
            .header(header::CONTENT_TYPE, "application/connect+json")
            .header("connect-protocol-version", "1")
            .body([&[0][..], &(message.len() as u32).to_be_bytes(), message.as_bytes()].concat());
        await_listening(send(start).await?).await
    }

    async fn open_socket(&self, tokens: &SandboxTokens) -> Result<Socket, RequestError> {
        // The path is not `/ws`, because E2B has one rate limit on that path for all sandboxes
        // together.
        let request = self
            .request(tokens, AGENT_PORT, Method::GET, &["link"])
            .header("e2b-traffic-access-token", &tokens.traffic_token)
            .header(websocket::SECRET_HEADER, tokens.agent_secret())
            .header(header::CONNECTION, "Upgrade")
            .header(header::UPGRADE, "websocket")
            .header(header::SEC_WEBSOCKET_VERSION, "13")
            .header(header::SEC_WEBSOCKET_KEY, generate_key());
        let upgraded = send(request).await?.upgrade().await.map_err(http::transport_error)?;
        Ok(WebSocketStream::from_raw_socket(upgraded, Role::Client, Some(websocket::config()))
            .await)
    }

    fn envd(&self, tokens: &SandboxTokens, path: &[&str]) -> RequestBuilder {
        let request = self.request(tokens, ENVD_PORT, Method::POST, path);
        request.header("x-access-token", &tokens.envd_token).timeout(http::REQUEST_TIMEOUT)
    }

    fn request(
        &self,
        tokens: &SandboxTokens,
        port: u16,
        method: Method,
        path: &[&str],
    ) -> RequestBuilder {
        self.0
            .request(method, path)
            .header("e2b-sandbox-id", &tokens.id)
            .header("e2b-sandbox-port", port)
    }
}

/// Reads envd's events until the sandbox agent is listening or has failed. Each event is a flag
/// byte, a length and JSON.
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
    let mut error_output = Vec::new();
    loop {
        let broken = |cause| {
            BackendError::undetermined(format_args!("the agent's start broke off: {cause}"))
        };
        let frame = next_frame().await.map_err(broken)?;
        let (data, end) = (&frame["event"]["data"], &frame["event"]["end"]);
        error_output.extend(
            BASE64_STANDARD.decode(data["stderr"].as_str().unwrap_or_default()).unwrap_or_default(),
        );
        error_output.extend(frame["error"]["message"].as_str().unwrap_or_default().bytes());
        // envd omits an exit code of 0. That code means that another sandbox agent was already
        // listening on the port.
        if data["stdout"].is_string()
            || (end.is_object() && end["exitCode"].as_i64().unwrap_or(0) == 0)
        {
            return Ok(());
        }
        if end.is_object() || frame["event"].is_null() {
            let error_output = String::from_utf8_lossy(&error_output);
            return Err(BackendError::permanent(format_args!(
                "the agent did not start: {:.500}",
                error_output.trim()
            )));
        }
    }
}
