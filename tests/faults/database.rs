//! A relay in front of Postgres, through which it can go away.

use std::{pin::pin, thread};

use reqwest::Url;
use sandgate_harness::{Gateway, block_on};
use tokio::{
    io::copy_bidirectional,
    net::{TcpListener, TcpStream},
    sync::watch,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Condition {
    Up,
    /// Every connection breaks, and new ones too.
    Down,
    /// Connections stay open, and nothing passes.
    Hanging,
}

/// Postgres is up again when this is dropped, so that a gateway that is dropped after it can clean up.
pub(crate) struct Database(watch::Sender<Condition>);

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
        let accept = async move {
            let (listener, _kept_open) = (TcpListener::from_std(listener).unwrap(), kept_open);
            while let Ok((near, _)) = listener.accept().await {
                tokio::spawn(relay(near, postgres.clone(), condition.clone()));
            }
        };
        thread::spawn(|| block_on(accept));
        gateway.restart_with(|builder| builder.env("SANDGATE_DATABASE_URL", url.as_str()));
        Self(switch)
    }

    pub(crate) fn set(&self, condition: Condition) {
        self.0.send_replace(condition);
    }
}

impl Drop for Database {
    fn drop(&mut self) {
        self.set(Condition::Up);
    }
}

async fn relay(mut near: TcpStream, postgres: String, mut condition: watch::Receiver<Condition>) {
    let mut far = TcpStream::connect(postgres).await.unwrap();
    near.set_nodelay(true).and(far.set_nodelay(true)).ok();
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
