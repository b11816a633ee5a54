//! Runs the real executable and talks to it as a user would.
//!
//! | Variable | Chooses | Default |
//! |---|---|---|
//! | `SANDGATE_TEST_BACKEND` | the backend's `kind`; `e2b` is a [`Hosted`] unless the settings give URLs | `local` |
//! | `SANDGATE_TEST_BACKEND_SETTINGS` | more lines for its table | |
//! | `SANDGATE_TEST_BIN` | the executable, such as a release build | the one built with the tests |
//! | `SANDGATE_TEST_IMAGE` | the image of `Gateway::sandbox` | `host` |
//! | `SANDGATE_TEST_POSTGRES` | a server on which each test makes a database | SQLite |
#![allow(dead_code, unreachable_pub, unused_imports, reason = "each suite uses a part of it")]

mod client;
mod events;
mod gateway;
mod hosted;
mod machine;
pub mod oci;
mod registry;
mod sandbox;

use std::{env, time::Duration};

pub use client::{Client, Reply};
pub use events::Events;
pub use gateway::{Builder, Gateway};
pub use hosted::{Hosted, Seen};
pub use machine::{Disk, Machine};
pub use registry::{SYSTEM_IMAGE, publish};
pub use sandbox::{Output, Sandbox};
pub use serde_json::{Value, json};

pub fn backend() -> String {
    env::var("SANDGATE_TEST_BACKEND").unwrap_or_else(|_| "local".into())
}

pub fn image() -> String {
    env::var("SANDGATE_TEST_IMAGE")
        .unwrap_or_else(|_| if backend() == "e2b" { SYSTEM_IMAGE.as_str() } else { "host" }.into())
}

/// Waits until `holds`. The limit is far above any real wait, so that a busy machine fails no test.
pub async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let wait = async {
        while !holds().await {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    };
    let waited = tokio::time::timeout(Duration::from_secs(90), wait).await;
    waited.unwrap_or_else(|_| panic!("it never came true that {what}"));
}

/// Runs async work to its end where nothing can be awaited, as in `drop`.
pub fn block_on<T: Send>(work: impl Future<Output = T> + Send) -> T {
    let run = || {
        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(work)
    };
    std::thread::scope(|scope| scope.spawn(run).join().unwrap())
}

/// Serves on loopback from a runtime of its own, so that it answers while a test blocks or cleans up.
pub fn serve_in_background(router: axum::Router) -> std::net::SocketAddr {
    use axum::serve::ListenerExt;
    static RUNTIME: std::sync::LazyLock<tokio::runtime::Runtime> =
        std::sync::LazyLock::new(|| tokio::runtime::Runtime::new().unwrap());
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    listener.set_nonblocking(true).unwrap();
    RUNTIME.spawn(async {
        let listener = tokio::net::TcpListener::from_std(listener).unwrap();
        axum::serve(listener.tap_io(|stream| drop(stream.set_nodelay(true))), router).await
    });
    address
}
