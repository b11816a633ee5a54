//! A stand-in for a Kubernetes API server that holds nothing and refuses every pod. Real clusters are
//! in `tests/kubernetes`.

use std::{
    fs,
    sync::{
        Arc,
        atomic::{AtomicU16, AtomicUsize, Ordering::SeqCst},
    },
};

use axum::{
    Json, Router,
    extract::State,
    http::{Method, StatusCode, Uri},
};
use sandgate_harness::{Value, json, serve_in_background};
use tempfile::NamedTempFile;

/// Pods are refused for a quota.
pub(super) const FULL: u16 = 403;
pub(super) const THROTTLING: u16 = 429;
pub(super) const FAILING: u16 = 500;
/// Reads fail too.
pub(super) const DOWN: u16 = 502;

pub(super) struct Cluster {
    shared: Arc<Shared>,
    kubeconfig: NamedTempFile,
}

struct Shared {
    status: AtomicU16,
    creates: AtomicUsize,
}

impl Cluster {
    pub(super) fn start(status: u16) -> Self {
        let shared = Arc::new(Shared { status: status.into(), creates: 0.into() });
        let address =
            serve_in_background(Router::new().fallback(answer).with_state(shared.clone()));
        let server = format!("http://{address}");
        let config = json!({
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test"}}],
            "clusters": [{"name": "test", "cluster": {"server": server}}],
        });
        let kubeconfig = NamedTempFile::new().unwrap();
        fs::write(&kubeconfig, config.to_string()).unwrap();
        Self { shared, kubeconfig }
    }

    /// The backend `cluster`, at $7 a second.
    pub(super) fn backend(&self) -> String {
        let kubeconfig = self.kubeconfig.path();
        let price = "price = { vcpu_hour = 25200, gib_hour = 0 }";
        let kind = "kind = 'kubernetes'\nnetwork_policy = false";
        format!("[backends.cluster]\n{kind}\nkubeconfig = {kubeconfig:?}\n{price}\n")
    }

    pub(super) fn set(&self, status: u16) {
        self.shared.status.store(status, SeqCst);
    }

    pub(super) fn creates(&self) -> usize {
        self.shared.creates.load(SeqCst)
    }
}

async fn answer(
    State(shared): State<Arc<Shared>>,
    method: Method,
    uri: Uri,
) -> (StatusCode, Json<Value>) {
    let refusal = |code: u16, reason: &str, message: &str| {
        let status =
            json!({"status": "Failure", "code": code, "reason": reason, "message": message});
        (StatusCode::from_u16(code).unwrap(), Json(status))
    };
    shared.creates.fetch_add(usize::from(method == Method::POST), SeqCst);
    match (shared.status.load(SeqCst), method) {
        (DOWN, _) => refusal(DOWN, "", "no upstream"),
        (FULL, Method::POST) => refusal(FULL, "Forbidden", "exceeded quota: pods"),
        (status, Method::POST) => refusal(status, "", "not now"),
        _ if uri.query().is_some_and(|query| query.contains("watch=true")) => {
            std::future::pending().await
        }
        _ if uri.path().ends_with("/pods") => {
            (StatusCode::OK, Json(json!({"metadata": {"resourceVersion": "1"}, "items": []})))
        }
        _ => refusal(404, "NotFound", "not found"),
    }
}
