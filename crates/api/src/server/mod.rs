//! Accepts connections, and closes those that are idle or stalled.

mod body;
mod tls;

use std::{io, pin::pin, sync::Arc, time::Duration};

use axum::{
    Router,
    body::{Body, HttpBody},
    http::Request,
};
use futures::{FutureExt, TryFutureExt};
use http_body_util::BodyExt;
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use rustix::net::sockopt;
use tokio::{
    net::{TcpListener, TcpStream},
    sync::{Notify, OwnedSemaphorePermit, Semaphore},
    time::sleep,
};
use tokio_util::{either::Either, io::InspectReader, sync::CancellationToken, task::TaskTracker};
use tower::ServiceExt;

use self::body::LimitedBody;
pub use self::tls::{Tls, TlsError};
use crate::limits::{Capacity, Limits};

const MAX_HEAD_BYTES: usize = 64 << 10;
/// Longer than SDKs (300 s) and load balancers (600 s) keep an idle connection, so that they never
/// send a request on a connection that the gateway is closing.
const IDLE_TIMEOUT: Duration = Duration::from_secs(620);
/// A training step's rollouts all connect at once.
const BACKLOG: i32 = 4096;
/// How long a shutdown waits for the first request of a client that has only just connected.
const FIRST_REQUEST_GRACE: Duration = Duration::from_secs(1);
const PAUSE_AFTER_FAILED_ACCEPT: Duration = Duration::from_millis(50);

pub struct Server {
    listener: TcpListener,
    shared: Arc<Shared>,
}

/// What all connections use.
struct Shared {
    router: Router,
    capacity: Arc<Capacity>,
    tls: Option<Tls>,
}

impl Server {
    pub fn new(
        listener: TcpListener,
        tls: Option<Tls>,
        router: Router,
        limits: Limits,
    ) -> io::Result<Self> {
        rustix::net::listen(&listener, BACKLOG)?;
        // Connections inherit these options. The kernel closes a connection whose peer is gone or
        // has stopped reading.
        let stall = limits.stall_timeout_s.0.as_millis().min(i32::MAX as u128);
        sockopt::set_tcp_user_timeout(&listener, stall as u32)?;
        sockopt::set_socket_keepalive(&listener, true)?;
        sockopt::set_tcp_keepidle(&listener, Duration::from_secs(60))?;
        sockopt::set_tcp_nodelay(&listener, true)?;
        Ok(Self {
            listener,
            shared: Shared { router, capacity: Capacity::new(limits), tls }.into(),
        })
    }

    /// Serves until `draining` is cancelled, then stops accepting and returns when all requests are
    /// answered.
    pub async fn run(self, draining: CancellationToken) {
        let shared = self.shared.clone();
        let Some(tls) = &shared.tls else { return self.accept_all(draining).await };
        tokio::select! {
            () = self.accept_all(draining) => {}
            never = tls.reload() => match never {},
        }
    }

    async fn accept_all(self, draining: CancellationToken) {
        let Self { listener, shared } = self;
        let connection_slots =
            Arc::new(Semaphore::new(shared.capacity.limits.max_connections.get() as usize));
        let connections = TaskTracker::new();
        let accept = async || {
            let slot = connection_slots.clone().acquire_owned().await.map_err(io::Error::other)?;
            let (stream, _) = listener.accept().await?;
            connections.spawn(serve(stream, slot, shared.clone(), draining.clone()));
            io::Result::Ok(())
        };
        while let Some(accepted) = draining.run_until_cancelled(accept()).await {
            if let Err(error) = accepted {
                tracing::warn!(%error, "a connection could not be accepted");
                sleep(PAUSE_AFTER_FAILED_ACCEPT).await;
            }
        }
        // Serve the clients in the backlog too. They have connected, so they will not try another replica.
        while let Some(Ok(())) = tokio::task::unconstrained(accept()).now_or_never() {}
        drop(listener);
        connections.close();
        connections.wait().await;
    }
}

async fn serve(
    stream: TcpStream,
    slot: OwnedSemaphorePermit,
    shared: Arc<Shared>,
    draining: CancellationToken,
) {
    let Shared { router, capacity, tls } = &*shared;
    let (limits, got_request) = (capacity.limits, Notify::new());
    let mut no_request_came = pin!(async {
        tokio::select! {
            () = sleep(limits.header_timeout_s.0) => {}
            () = draining.cancelled().then(|()| sleep(FIRST_REQUEST_GRACE)) => {}
        }
    });
    let stream = match tls {
        None => Either::Left(stream),
        // TLS's state is boxed, so that a plain connection does not pay for it.
        Some(tls) => tokio::select! {
            accepted = tls.accept(stream).map_ok(Box::new).boxed() => match accepted {
                Ok(stream) => Either::Right(stream),
                Err(error) => return tracing::debug!(%error, "a TLS handshake failed"),
            },
            () = &mut no_request_came => return,
        },
    };
    let service = service_fn(|mut request: Request<Incoming>| {
        got_request.notify_one();
        let permit = capacity.permit(request.body().size_hint().lower());
        request.extensions_mut().insert(permit.clone());
        let request = request.map(|body| Body::new(LimitedBody::new(body, &limits)));
        router.clone().oneshot(request).map_ok(|response| {
            response.map(|body| {
                body.map_err(move |error| {
                    let _kept_until_the_reply_ends = &permit;
                    error
                })
            })
        })
    });
    let stream = InspectReader::new(stream, move |_: &[u8]| {
        let _kept_through_an_upgrade = &slot;
    });
    let mut connection = pin!(
        http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(IDLE_TIMEOUT)
            .max_header_size(MAX_HEAD_BYTES)
            .serve_connection(TokioIo::new(stream), service)
            .with_upgrades()
    );
    tokio::select! {
        biased;
        _ = &mut connection => return,
        () = got_request.notified() => {}
        () = no_request_came => return,
    }
    tokio::select! {
        biased;
        _ = &mut connection => return,
        () = draining.cancelled() => connection.as_mut().graceful_shutdown(),
    }
    connection.await.ok();
}
