//! A relay in front of Postgres, through which it can go away.

use std::{
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    thread,
};

use reqwest::Url;
use sandgate_harness::{Gateway, block_on};
use tokio::{
    io::{copy_bidirectional, join},
    net::{TcpListener, TcpStream},
    sync::watch,
};
use tokio_util::io::InspectReader;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Condition {
    Up,
    /// Every connection breaks, and new ones too.
    Down,
    /// Connections stay open, and nothing passes.
    Hanging,
}

/// Postgres is up again when this is dropped, so that a gateway that is dropped after it can clean up.
pub(crate) struct Database {
    switch: watch::Sender<Condition>,
    bytes_sent: Arc<AtomicU64>,
}

impl Database {
    /// Restarts the gateway behind the relay. [`Gateway::database`] still goes straight to Postgres.
    pub(crate) fn interpose(gateway: &mut Gateway) -> Self {
        let mut url = Url::parse(gateway.database_url()).unwrap();
        assert_eq!(url.scheme(), "postgres", "run this under tools/with-postgres");
        let postgres = format!("{}:{}", url.host_str().unwrap(), url.port().unwrap_or(5432));
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        url.set_host(Some("127.0.0.1")).unwrap();
        url.set_port(Some(listener.local_addr().unwrap().port())).unwrap();
        listener.set_nonblocking(true).unwrap();

        let (switch, condition) = watch::channel(Condition::Up);
        let kept_open = switch.clone();
        let bytes_sent = Arc::new(AtomicU64::new(0));
        let counter = bytes_sent.clone();
        let accept = async move {
            let (listener, _kept_open) = (TcpListener::from_std(listener).unwrap(), kept_open);
            while let Ok((near, _)) = listener.accept().await {
                tokio::spawn(relay(near, postgres.clone(), condition.clone(), counter.clone()));
            }
        };
        thread::spawn(|| block_on(accept));
        gateway.restart_with(|builder| builder.env("SANDGATE_DATABASE_URL", url.as_str()));
        Self { switch, bytes_sent }
    }

    /// How many bytes Postgres has sent through the relay.
    pub(crate) fn bytes_sent(&self) -> u64 {
        self.bytes_sent.load(Relaxed)
    }

    pub(crate) fn set(&self, condition: Condition) {
        self.switch.send_replace(condition);
    }
}

impl Drop for Database {
    fn drop(&mut self) {
        self.set(Condition::Up);
    }
}

async fn relay(
    mut near: TcpStream,
    postgres: String,
    mut condition: watch::Receiver<Condition>,
    bytes_sent: Arc<AtomicU64>,
) {
    let mut far = TcpStream::connect(postgres).await.unwrap();
    near.set_nodelay(true).and(far.set_nodelay(true)).ok();
    let (replies, queries) = far.split();
    let count = |bytes: &[u8]| {
        bytes_sent.fetch_add(bytes.len() as u64, Relaxed);
    };
    let mut far = join(InspectReader::new(replies, count), queries);
    let mut copy = pin!(copy_bidirectional(&mut near, &mut far));
    loop {
        let now = *condition.borrow_and_update();
        if now == Condition::Down {
            return;
        }
        tokio::select! {
            _ = &mut copy, if now == Condition::Up => return,
            _ = condition.changed() => {}
        }
    }
}
