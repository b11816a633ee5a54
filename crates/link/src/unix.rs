//! A Unix socket that avoids needless wake-ups.
//!
//! Tokio's `UnixStream` always registers for write readiness, which Linux reports whenever the peer
//! has read. Those wake-ups, one at each end, would take a tenth of a small call's time.

use std::{
    io::{self, IoSlice},
    os::fd::AsFd,
    pin::Pin,
    task::{Context, Poll, ready},
};

use rustix::{io::Errno, net::Shutdown};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::{UnixStream, unix::pipe},
};

/// The socket is registered with Tokio as the ends of a pipe, because each pipe end is watched in
/// only one direction.
pub struct Socket {
    socket: pipe::Receiver,
    /// This is registered only while the socket's send buffer is full.
    write_waiter: Option<pipe::Sender>,
}

impl Socket {
    pub fn new(stream: UnixStream) -> io::Result<Self> {
        let socket = pipe::Receiver::from_owned_fd_unchecked(stream.into_std()?.into())?;
        Ok(Self { socket, write_waiter: None })
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_read(cx, buffer)
    }
}

impl AsyncWrite for Socket {
    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        pieces: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        loop {
            if let Some(write_waiter) = &self.write_waiter {
                ready!(write_waiter.poll_write_ready(cx))?;
                self.write_waiter = None;
            }
            match rustix::io::writev(&self.socket, pieces) {
                Err(Errno::AGAIN) => {
                    let copy = self.socket.as_fd().try_clone_to_owned()?;
                    self.write_waiter = Some(pipe::Sender::from_owned_fd_unchecked(copy)?);
                }
                written => return Poll::Ready(Ok(written?)),
            }
        }
    }

    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(rustix::net::shutdown(&self.socket, Shutdown::Write)?))
    }
}
