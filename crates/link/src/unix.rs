//! A Unix socket that wakes its task only when there is something to do.
//!
//! Tokio's own always asks to hear of room to write, and Linux reports that whenever the peer has read.
//! Those idle wake-ups, one at each end, would be a tenth of a small call's time.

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

/// To Tokio it is the ends of a pipe, each of which is watched in one direction.
pub struct Socket {
    socket: pipe::Receiver,
    /// Only for as long as there is no room.
    room: Option<pipe::Sender>,
}

impl Socket {
    pub fn new(stream: UnixStream) -> io::Result<Self> {
        let socket = pipe::Receiver::from_owned_fd_unchecked(stream.into_std()?.into())?;
        Ok(Self { socket, room: None })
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
            if let Some(room) = &self.room {
                ready!(room.poll_write_ready(cx))?;
                self.room = None;
            }
            match rustix::io::writev(&self.socket, pieces) {
                Err(Errno::AGAIN) => {
                    let copy = self.socket.as_fd().try_clone_to_owned()?;
                    self.room = Some(pipe::Sender::from_owned_fd_unchecked(copy)?);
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
