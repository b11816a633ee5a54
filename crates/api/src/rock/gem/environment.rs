//! GEM environments. Each runs in its own sandbox, served by `server.py`.

use std::{sync::Arc, time::Duration};

use futures::TryStreamExt;
use sandgate_control::{Caller, Command, Control, Error, Handle, Result, StartRequest};
use sandgate_link::calls::{Ending, Program};
use sandgate_model::SandboxId;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

/// The port of ROCK's own in-sandbox daemon, so images made for ROCK leave it free.
const PORT: u16 = 22555;
const MAKE_TIMEOUT: Duration = Duration::from_secs(300);

#[derive(Serialize)]
#[serde(tag = "call", rename_all = "snake_case")]
pub(super) enum GemCall {
    Reset { seed: Option<i64> },
    Step { action: String },
    List,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Reply<T> {
    Ok(T),
    Error(String),
}

/// Starts a sandbox and makes the environment in it. If that fails, the sandbox is stopped, even if the
/// caller has hung up.
pub(super) async fn make(
    control: Arc<Control>,
    caller: Caller,
    request: StartRequest,
    env_id: String,
) -> Result<SandboxId> {
    let make = async move {
        let id = control.starts.start(&caller, request).await?.id;
        let made = serve(&control.sandboxes.handle(&caller, &id).await?, env_id).await;
        if made.is_err() {
            control.stops.stop(&caller, &id).await?;
        }
        made.and(Ok(id))
    };
    tokio::spawn(tracing::Instrument::in_current_span(make)).await?
}

pub(super) async fn ask<T: DeserializeOwned>(sandbox: &Handle, call: GemCall) -> Result<T> {
    let operation = match call {
        GemCall::Reset { .. } => "gem_reset",
        GemCall::Step { .. } => "gem_step",
        GemCall::List => "gem_list",
    };
    let line = format!("{}\n", serde_json::json!(call));
    let mut payload = sandbox.ask_port(operation, PORT, line.into()).await?;

    let mut reply = Vec::new();
    let broken = |cause: std::io::Error| Error::OutcomeUnknown(cause.to_string());
    while let Some(chunk) = payload.try_next().await.map_err(broken)? {
        if reply.len() + chunk.len() > sandbox.output_cap() {
            return Err(Error::BadReply("the environment's reply is above max_output".into()));
        }
        reply.extend_from_slice(&chunk);
    }
    match serde_json::from_slice(&reply) {
        Ok(Reply::Ok(reply)) => Ok(reply),
        Ok(Reply::Error(raised)) => Err(Error::invalid("the environment raised", raised)),
        Err(cause) => Err(Error::BadReply(format!("the environment's reply: {cause}"))),
    }
}

async fn serve(sandbox: &Handle, env_id: String) -> Result<()> {
    let argv = ["python3", "-c", include_str!("server.py"), &PORT.to_string(), &env_id];
    let program = Program::Argv(argv.map(String::from).into());
    let outcome =
        sandbox.execute(Command { timeout: Some(MAKE_TIMEOUT), ..Command::new(program) }).await?;
    let stderr = String::from_utf8_lossy(&outcome.stderr);
    let cause = match outcome.ending {
        Ending::Exited(0) => return Ok(()),
        Ending::Timeout => "it took too long",
        Ending::OutOfMemory => "out of memory",
        Ending::OutOfDisk => "out of disk",
        _ => stderr.lines().last().unwrap_or("python3 died"),
    };
    let image = &sandbox.sandbox().image;
    Err(Error::invalid("env_id", format!("`{env_id}` could not be made on {image}: {cause}")))
}
