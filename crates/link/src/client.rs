//! The gateway's end of a link.

use std::{io, sync::Arc, task::Poll};

use futures::{
    StreamExt,
    stream::{self, AbortHandle, Abortable},
};
use http::StatusCode;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    sync::oneshot,
};

use crate::{
    Payload, Refusal,
    calls::{Call, Hello},
    connection::{Connection, RESPONSE_TIMEOUT},
    wire::{self, MessageMemory, WireError},
};

const REFUSAL_LIMIT: usize = 64 << 10;

#[derive(Debug, thiserror::Error)]
pub enum LinkError {
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// The call may or may not have arrived.
    #[error("the link to the sandbox dropped: {0}")]
    Dropped(String),
    #[error("the sandbox's agent broke the protocol: {0}")]
    Protocol(String),
    /// The caller's own stream failed.
    #[error("the upload broke off: {0}")]
    Payload(io::Error),
}

impl From<h2::Error> for LinkError {
    fn from(error: h2::Error) -> Self {
        Self::Dropped(wire::with_causes(&error))
    }
}

impl From<WireError> for LinkError {
    fn from(error: WireError) -> Self {
        match error {
            WireError::Interrupted(reason) => Self::Dropped(reason),
            WireError::TooLong { .. } | WireError::Malformed(_) => {
                Self::Protocol(error.to_string())
            }
        }
    }
}

/// A connection to an agent, which carries any number of calls at once. It closes when its last
/// clone is dropped and its last call has ended.
#[derive(Clone)]
pub struct Link {
    connection: Connection,
    boot_id: Arc<str>,
    reply_memory: Option<Arc<dyn MessageMemory>>,
}

impl Link {
    pub async fn open(
        stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    ) -> Result<Self, LinkError> {
        let opening = tokio::time::timeout(RESPONSE_TIMEOUT, Self::handshake(stream)).await;
        opening.map_err(|_| LinkError::Dropped("the agent did not answer".into()))?
    }

    async fn handshake(
        stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    ) -> Result<Self, LinkError> {
        let connection = Connection::open(stream).await?;
        let link = Self { connection, boot_id: Arc::default(), reply_memory: None };
        let greeting = link.call(&Hello {}).await?;
        if greeting.version != wire::VERSION {
            let (theirs, ours) = (greeting.version, wire::VERSION);
            return Err(LinkError::Protocol(format!("it speaks version {theirs}, not {ours}")));
        }
        Ok(Self { boot_id: greeting.boot_id.into(), ..link })
    }

    /// Identifies the agent process. If it differs from an earlier link's, the agent has restarted
    /// and does not have the results of earlier commands.
    pub fn boot_id(&self) -> &str {
        &self.boot_id
    }

    /// Makes this clone's calls reserve space in `memory` before they read a reply.
    pub fn with_reply_memory(self, memory: Option<Arc<dyn MessageMemory>>) -> Self {
        Self { reply_memory: memory, ..self }
    }

    pub fn is_closed(&self) -> bool {
        self.connection.is_closed()
    }

    pub async fn call<C: Call>(&self, call: &C) -> Result<C::Reply, LinkError> {
        Ok(self.send(call, None).await?.0)
    }

    /// Makes a call with payloads, which can flow in both directions at once. Dropping this future,
    /// or dropping the reply's payload before its end, also aborts the upload.
    pub async fn exchange<C: Call>(
        &self,
        call: &C,
        upload: Option<Payload>,
    ) -> Result<(C::Reply, Payload), LinkError> {
        let Some(upload) = upload else { return self.send(call, None).await };
        let (upload, mut guard) = UploadGuard::wrap(upload);
        match self.send(call, Some(upload)).await {
            Ok((reply, download)) => Ok((reply, guard.attach_to(download))),
            Err(error) => Err(guard.failure.try_recv().map_or(error, LinkError::Payload)),
        }
    }

    async fn send<C: Call>(
        &self,
        call: &C,
        upload: Option<Payload>,
    ) -> Result<(C::Reply, Payload), LinkError> {
        let response = self.connection.post(C::PATH, wire::encode(call, upload)).await?;
        match response.status() {
            StatusCode::OK => {
                let memory = self.reply_memory.as_deref();
                Ok(wire::decode_within(response.into_body(), call.reply_limit(), memory).await?)
            }
            wire::REFUSED => {
                Err(LinkError::Refused(wire::decode(response.into_body(), REFUSAL_LIMIT).await?.0))
            }
            status => Err(LinkError::Protocol(format!("it answered with status {status}"))),
        }
    }
}

/// A handle on an upload that the connection has taken over. It receives the upload's error, and
/// aborts the upload when dropped.
struct UploadGuard {
    failure: oneshot::Receiver<io::Error>,
    abort: Option<AbortHandle>,
}

impl UploadGuard {
    fn wrap(upload: Payload) -> (Payload, Self) {
        let (report, failure) = oneshot::channel();
        let mut report = Some(report);
        let (abort, registration) = AbortHandle::new_pair();
        let mut upload = Abortable::new(upload, registration);
        let watched = stream::poll_fn(move |cx| match upload.poll_next_unpin(cx) {
            Poll::Ready(Some(Err(error))) => {
                let kind = error.kind();
                report.take().map(|report| report.send(error));
                Poll::Ready(Some(Err(kind.into())))
            }
            Poll::Ready(None) if upload.is_aborted() => {
                Poll::Ready(Some(Err(io::ErrorKind::ConnectionAborted.into())))
            }
            other => other,
        });
        (watched.boxed(), Self { failure, abort: Some(abort) })
    }

    fn attach_to(mut self, mut download: Payload) -> Payload {
        stream::poll_fn(move |cx| {
            let next = download.poll_next_unpin(cx);
            if matches!(next, Poll::Ready(None)) {
                self.disarm();
            }
            next
        })
        .boxed()
    }

    fn disarm(&mut self) {
        self.abort = None;
    }
}

impl Drop for UploadGuard {
    fn drop(&mut self) {
        if let Some(abort) = &self.abort {
            abort.abort();
        }
    }
}
