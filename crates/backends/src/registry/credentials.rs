//! Gets the username and password of a login, from a credential helper if necessary.

use std::{
    collections::HashMap,
    process::Stdio,
    sync::{Arc, LazyLock},
    time::Duration,
};

use parking_lot::Mutex;
use sandgate_model::{CredentialHelper, CredentialSource, Credentials, RegistryLogin};
use serde::Deserialize;
use tokio::{
    io::AsyncWriteExt,
    process::Command,
    time::{Instant, timeout},
};

use super::error::{RegistryError, Result};

const HELPER_TIMEOUT: Duration = Duration::from_secs(30);
/// A helper does not say when its answer expires, so an answer serves only a burst of pulls.
const REUSE_ANSWER_FOR: Duration = Duration::from_secs(30);
const REUSE_FAILURE_FOR: Duration = Duration::from_secs(2);
/// The username with which Azure's registry takes an identity token as a password.
pub const IDENTITY_TOKEN_USER: &str = "00000000-0000-0000-0000-000000000000";

/// Each entry is locked while its helper runs, so that concurrent pulls share one run.
static ANSWERS: LazyLock<Mutex<HashMap<CredentialHelper, SharedAnswer>>> =
    LazyLock::new(Mutex::default);

type SharedAnswer = Arc<tokio::sync::Mutex<Option<Answer>>>;

struct Answer {
    outcome: Result<Option<Credentials>, String>,
    expires: Instant,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct HelperOutput {
    username: String,
    secret: String,
}

/// Returns `None` if there is no login, or its helper has none for the registry. If the helper's
/// last answer equals `refused`, the helper is asked again.
pub(super) async fn fetch(
    login: Option<&RegistryLogin>,
    refused: Option<&Credentials>,
) -> Result<Option<Credentials>> {
    let helper = match login {
        Some(RegistryLogin::Caller(credentials)) => return Ok(Some(credentials.clone())),
        _ => match login.and_then(RegistryLogin::configured).map(|login| &login.source) {
            None => return Ok(None),
            Some(CredentialSource::Fixed(credentials)) => return Ok(Some(credentials.clone())),
            Some(CredentialSource::Helper(helper)) => helper,
        },
    };
    let shared = ANSWERS.lock().entry(helper.clone()).or_default().clone();
    let mut last = shared.lock().await;
    let is_usable = |answer: &Answer| {
        let was_refused = matches!(&answer.outcome, Ok(Some(given)) if Some(given) == refused);
        answer.expires > Instant::now() && !was_refused
    };
    let answer = match last.take().filter(is_usable) {
        Some(answer) => answer,
        None => {
            let outcome = timeout(HELPER_TIMEOUT, run(helper)).await;
            let outcome = outcome.unwrap_or_else(|_| Err("did not answer in time".into()));
            let lasts = if outcome.is_ok() { REUSE_ANSWER_FOR } else { REUSE_FAILURE_FOR };
            Answer { outcome, expires: Instant::now() + lasts }
        }
    };
    last.insert(answer).outcome.clone().map_err(|cause| {
        let name = helper.program.file_name().unwrap_or_default().display().to_string();
        RegistryError::Helper { name, cause }
    })
}

/// No error quotes the helper's output, which may contain a secret.
async fn run(helper: &CredentialHelper) -> Result<Option<Credentials>, String> {
    let mut command = Command::new(&helper.program);
    command.arg("get").stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
    let cannot_run = |error| format!("cannot be run: {error}");
    let mut process = command.kill_on_drop(true).spawn().map_err(cannot_run)?;
    if let Some(mut stdin) = process.stdin.take() {
        // A helper may exit without reading its input.
        stdin.write_all(helper.server.as_bytes()).await.ok();
    }
    let output = process.wait_with_output().await.map_err(cannot_run)?;
    if !output.status.success() {
        let has_none = String::from_utf8_lossy(&output.stdout).contains("credentials not found");
        return if has_none { Ok(None) } else { Err(format!("failed ({})", output.status)) };
    }
    let HelperOutput { username, secret } = serde_json::from_slice(&output.stdout)
        .map_err(|_| "did not print JSON with `Username` and `Secret`")?;
    let username = if username == "<token>" { IDENTITY_TOKEN_USER.into() } else { username };
    Ok((!secret.is_empty()).then_some(Credentials { username, password: secret }))
}
