//! Forwards connections to servers inside the sandbox.

use std::{
    io::{self, ErrorKind},
    net::{Ipv4Addr, Ipv6Addr},
    time::Duration,
};

use futures::{StreamExt, TryStreamExt, stream};
use sandgate_link::{Payload, Refusal, RefusalKind, calls::ConnectPort};
use tokio::{
    io::AsyncWriteExt,
    net::{TcpStream, tcp::OwnedWriteHalf},
};
use tokio_util::{io::ReaderStream, task::AbortOnDropHandle};

/// On loopback, connecting blocks only if the server's accept queue is full.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
const CHUNK: usize = 64 << 10;

pub(crate) async fn connect(
    ConnectPort { port }: ConnectPort,
    upload: Payload,
) -> Result<((), Option<Payload>), Refusal> {
    let connection = dial(port).await.map_err(|error| match error.kind() {
        ErrorKind::ConnectionRefused => {
            Refusal::new(RefusalKind::NotFound, format!("nothing listens on port {port}"))
        }
        _ => Refusal::cannot(format!("connect to port {port}"), error),
    })?;
    let (reader, writer) = connection.into_split();
    let sending = AbortOnDropHandle::new(tokio::spawn(send(upload, writer)));
    // If the server closes its sending side, the upload continues. If the caller hangs up, both
    // directions end.
    let half_closed = stream::once(async { drop(sending.detach()) }).filter_map(async |()| None);
    Ok(((), Some(ReaderStream::with_capacity(reader, CHUNK).chain(half_closed).boxed())))
}

async fn dial(port: u16) -> io::Result<TcpStream> {
    let either = async {
        // Servers that are configured with `localhost` often listen only on `::1`.
        match TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await {
            Err(first) => TcpStream::connect((Ipv6Addr::LOCALHOST, port)).await.or(Err(first)),
            connected => connected,
        }
    };
    let connection = tokio::time::timeout(CONNECT_TIMEOUT, either).await??;
    connection.set_nodelay(true)?;
    Ok(connection)
}

async fn send(mut upload: Payload, mut writer: OwnedWriteHalf) -> io::Result<()> {
    while let Some(chunk) = upload.try_next().await? {
        writer.write_all(&chunk).await?;
    }
    Ok(())
}
