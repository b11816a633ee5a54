//! Accepts links as WebSockets on a TCP port. The sandbox's secret is the only authentication.

use std::{
    error::Error,
    io::{ErrorKind, Write},
    net::Ipv4Addr,
    time::Duration,
};

use http::StatusCode;
use sandgate_link::websocket;
use tokio::net::{TcpListener, TcpStream};
use tokio_tungstenite::tungstenite::handshake::server::{ErrorResponse, Request};

use crate::{listener, routes::Router, state_dir::StateDir};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const SECRET_SIZE_LIMIT: usize = 4096;

pub(crate) struct WebSocketListener {
    socket: TcpListener,
    state_dir: StateDir,
}

impl WebSocketListener {
    /// Returns `None` if the port is in use. That happens in a copy of a sandbox whose running
    /// agent was copied too.
    pub(crate) async fn open(port: u16, state_dir: &StateDir) -> std::io::Result<Option<Self>> {
        match TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)).await {
            Ok(socket) => Ok(Some(Self { socket, state_dir: state_dir.clone() })),
            Err(error) if error.kind() == ErrorKind::AddrInUse => Ok(None),
            Err(error) => Err(error),
        }
    }

    pub(crate) async fn serve(self, router: Router) {
        // The backend waits for this line, or for the agent to exit.
        let _ = writeln!(std::io::stdout(), "listening");
        loop {
            match self.socket.accept().await {
                Ok((stream, _)) => drop(tokio::spawn(link(router, stream, self.state_dir.clone()))),
                Err(_) => tokio::time::sleep(listener::PAUSE_AFTER_FAILED_ACCEPT).await,
            }
        }
    }
}

async fn link(
    router: Router,
    stream: TcpStream,
    state_dir: StateDir,
) -> Result<(), Box<dyn Error + Send + Sync>> {
    stream.set_nodelay(true)?;
    let check = |request: &Request, accepted| {
        // Read the secret each time, so that a copied agent checks the copy's secret and not the
        // original's.
        let secret = state_dir.read(websocket::SECRET_FILE, SECRET_SIZE_LIMIT).unwrap_or_default();
        let offered = request.headers().get(websocket::SECRET_HEADER).map(|value| value.as_bytes());
        if !secret.is_empty()
            && offered.is_some_and(|offered| constant_time_eq::constant_time_eq(offered, &secret))
        {
            return Ok(accepted);
        }
        let mut refusal = ErrorResponse::new(None);
        *refusal.status_mut() = StatusCode::UNAUTHORIZED;
        Err(refusal)
    };
    let handshake =
        tokio_tungstenite::accept_hdr_async_with_config(stream, check, Some(websocket::config()));
    let socket = tokio::time::timeout(HANDSHAKE_TIMEOUT, handshake).await??;
    Ok(listener::link(router, websocket::bytes(socket, ())).await?)
}
