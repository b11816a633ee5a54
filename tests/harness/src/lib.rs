//! Runs the real executable and talks to it as a user would.
//!
//! | Variable | Chooses | Default |
//! |---|---|---|
//! | `SANDGATE_TEST_BACKEND` | the backend's `kind`; `e2b` is an [`E2bStandIn`] unless the settings give URLs | `local` |
//! | `SANDGATE_TEST_BACKEND_SETTINGS` | more lines for its table | |
//! | `SANDGATE_TEST_BIN` | the executable, such as a release build | the one built with the tests |
//! | `SANDGATE_TEST_IMAGE` | the image of `Gateway::sandbox` | `host` |
//! | `SANDGATE_TEST_POSTGRES` | a server on which each test makes a database | SQLite |
//! | `SANDGATE_TEST_STORAGE` | the `registry` in `[storage]` | none |
#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

mod build;
mod client;
mod database;
mod e2b;
mod events;
mod gateway;
mod machine;
pub mod oci;
mod registry;
mod sandbox;

use std::{
    env,
    path::{Path, PathBuf},
    time::Duration,
};

pub use build::Build;
pub use client::{Client, Reply};
pub use e2b::{E2bProxy, E2bStandIn, RecordedRequest};
pub use events::{Event, Events};
pub use gateway::{Builder, Gateway};
pub use machine::{Disk, Machine};
pub use registry::{SYSTEM_IMAGE, publish};
pub use sandbox::{Output, Sandbox};
pub use serde_json::{Value, json};

/// The gateway executable under test.
pub fn executable() -> PathBuf {
    let named = ["SANDGATE_TEST_BIN", "CARGO_BIN_EXE_sandgate"].into_iter().find_map(env::var_os);
    named.expect("run the tests with Cargo, or set SANDGATE_TEST_BIN").into()
}

/// The absolute path of a file, given its path from the root of the repository.
pub fn repository_file(path: &str) -> PathBuf {
    let mut folders = Path::new(env!("CARGO_MANIFEST_DIR")).ancestors();
    folders.find(|folder| folder.join("Cargo.lock").exists()).unwrap().join(path)
}

/// The `kind` of the backend under test.
pub fn backend() -> String {
    env::var("SANDGATE_TEST_BACKEND").unwrap_or_else(|_| "local".into())
}

/// Whether the backend's settings put sandboxes on gVisor's kernel.
pub fn on_gvisor() -> bool {
    env::var("SANDGATE_TEST_BACKEND_SETTINGS").is_ok_and(|settings| settings.contains("gvisor"))
}

/// The image that a sandbox starts from unless the test names another.
pub fn image() -> String {
    env::var("SANDGATE_TEST_IMAGE")
        .unwrap_or_else(|_| if backend() == "e2b" { SYSTEM_IMAGE.as_str() } else { "host" }.into())
}

/// Polls until `condition` is true. The limit is far above any real wait, so that a busy machine fails no test.
pub async fn eventually(what: &str, condition: impl AsyncFnMut() -> bool) {
    eventually_within(Duration::from_secs(90), what, condition).await;
}

/// Like [`eventually`], for a time limit that the gateway promises.
pub async fn eventually_within(
    limit: Duration,
    what: &str,
    mut condition: impl AsyncFnMut() -> bool,
) {
    let wait = async {
        while !condition().await {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    };
    within(limit, what, wait).await;
}

/// Fails the test if `work` takes longer than `limit`.
pub async fn within<T>(limit: Duration, what: &str, work: impl Future<Output = T>) -> T {
    let finished = tokio::time::timeout(limit, work).await;
    finished.unwrap_or_else(|_| panic!("expected within {limit:?}: {what}"))
}

/// Runs a future to completion on another thread, for code that cannot await, such as `drop`.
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
