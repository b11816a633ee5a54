//! Accepts links on a Unix socket, and serves HTTP/2 on each link.

use std::{
    convert::Infallible,
    io,
    os::{
        fd::OwnedFd,
        linux::net::SocketAddrExt,
        unix::net::{self, SocketAddr},
    },
    time::Duration,
};

use futures::FutureExt;
use hyper::{server::conn::http2, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use sandgate_link::{unix::Socket, wire};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{UnixListener, UnixStream},
};

use crate::routes::{self, Router};

/// `accept` fails while the sandbox is out of descriptors or memory, so it is retried after this
/// pause.
pub(crate) const PAUSE_AFTER_FAILED_ACCEPT: Duration = Duration::from_millis(50);
const CALLS_PER_LINK: u32 = 4096;
const KEEP_ALIVE: Duration = Duration::from_secs(30);

/// The address is an abstract socket name, so no change to the sandbox's files can remove it.
pub(crate) fn default_address() -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name("sandgate-agent")
}

pub(crate) struct Listener {
    socket: UnixListener,
    /// Whether to check the peer's user id. An abstract socket has no permissions, so any user in
    /// the sandbox can connect.
    checks_peer: bool,
}

impl Listener {
    pub(crate) fn open(inherited: Option<OwnedFd>) -> io::Result<Self> {
        let checks_peer = inherited.is_none();
        let socket = match inherited {
            Some(fd) => net::UnixListener::from(fd),
            None => net::UnixListener::bind_addr(&default_address()?)?,
        };
        socket.set_nonblocking(true)?;
        Ok(Self { socket: UnixListener::from_std(socket)?, checks_peer })
    }

    pub(crate) async fn serve(self, router: Router) {
        loop {
            match self.socket.accept().await {
                Ok((stream, _)) if self.is_authorized(&stream) => {
                    drop(Socket::new(stream).map(|socket| tokio::spawn(link(router, socket))))
                }
                Ok(_) => {}
                Err(_) => tokio::time::sleep(PAUSE_AFTER_FAILED_ACCEPT).await,
            }
        }
    }

    fn is_authorized(&self, stream: &UnixStream) -> bool {
        let own_uid = rustix::process::geteuid().as_raw();
        !self.checks_peer || stream.peer_cred().is_ok_and(|peer| peer.uid() == own_uid)
    }
}

pub(crate) async fn link(
    router: Router,
    stream: impl AsyncRead + AsyncWrite + Unpin,
) -> hyper::Result<()> {
    let service = service_fn(|request| routes::answer(router, request).map(Ok::<_, Infallible>));
    http2::Builder::new(TokioExecutor::new())
        .initial_stream_window_size(wire::STREAM_WINDOW)
        .initial_connection_window_size(wire::CONNECTION_WINDOW)
        .max_frame_size(wire::FRAME_SIZE)
        .max_concurrent_streams(CALLS_PER_LINK)
        // Many calls may be cancelled at once, and that must not close the link for the other
        // calls.
        .max_pending_accept_reset_streams(CALLS_PER_LINK as usize)
        .max_local_error_reset_streams(None)
        // Without pings, a dead link would block a process's output and keep the sandbox busy.
        .timer(TokioTimer::new())
        .keep_alive_interval(KEEP_ALIVE)
        .keep_alive_timeout(KEEP_ALIVE)
        .auto_date_header(false)
        .serve_connection(TokioIo::new(stream), service)
        .await
}
