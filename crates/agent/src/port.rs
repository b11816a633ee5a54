//! Connections to servers inside the sandbox.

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

/// On loopback only a server whose queue is full keeps a caller waiting.
const PATIENCE: Duration = Duration::from_secs(30);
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
    // A server that has finished talking may still listen, but a caller who hangs up ends both directions.
    let half_closed = stream::once(async { drop(sending.detach()) }).filter_map(async |()| None);
    Ok(((), Some(ReaderStream::with_capacity(reader, CHUNK).chain(half_closed).boxed())))
}

async fn dial(port: u16) -> io::Result<TcpStream> {
    let either = async {
        // Servers that are told `localhost` often listen on `::1` alone.
        match TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await {
            Err(first) => TcpStream::connect((Ipv6Addr::LOCALHOST, port)).await.or(Err(first)),
            connected => connected,
        }
    };
    let connection = tokio::time::timeout(PATIENCE, either).await??;
    connection.set_nodelay(true)?;
    Ok(connection)
}

async fn send(mut upload: Payload, mut writer: OwnedWriteHalf) -> io::Result<()> {
    while let Some(chunk) = upload.try_next().await? {
        writer.write_all(&chunk).await?;
    }
    Ok(())
}
