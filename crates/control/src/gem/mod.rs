//! GEM environments. Each lives in a sandbox of its own, in the small server beside this file.

use std::{sync::Arc, time::Duration};

use futures::TryStreamExt;
use sandgate_link::calls::{ConnectPort, Ending, Env, Program};
use sandgate_model::SandboxId;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{Caller, Command, Control, Error, Handle, Resend, Result, StartRequest, Upload};

/// Where ROCK's own agent would listen, so no image made for ROCK uses it.
const PORT: u16 = 22555;
const MAKE_TIMEOUT: Duration = Duration::from_secs(300);

#[derive(Serialize)]
#[serde(tag = "call", rename_all = "snake_case")]
pub enum GemCall {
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

impl Control {
    /// Starts a sandbox and makes the environment in it. If that fails, the sandbox is stopped.
    pub async fn make_gem(
        self: &Arc<Self>,
        caller: &Caller,
        request: StartRequest,
        env_id: String,
    ) -> Result<SandboxId> {
        let caller = caller.clone();
        self.detached(|control| async move {
            let id = control.start(&caller, request).await?.id;
            let made = control.handle(&caller, &id).await?.serve_gem(env_id).await;
            if made.is_err() {
                control.stop(&caller, &id).await?;
            }
            made.and(Ok(id))
        })
        .await
    }
}

impl Handle {
    pub async fn gem<T: DeserializeOwned>(&self, call: GemCall) -> Result<T> {
        let operation = match call {
            GemCall::Reset { .. } => "gem_reset",
            GemCall::Step { .. } => "gem_step",
            GemCall::List => "gem_list",
        };
        let line = Upload::Whole(format!("{}\n", serde_json::json!(call)).into());
        let (_, mut payload) =
            self.exchange(operation, ConnectPort { port: PORT }, Resend::Never, line).await?;

        let mut reply = Vec::new();
        let broken = |cause: std::io::Error| Error::OutcomeUnknown(cause.to_string());
        while let Some(chunk) = payload.try_next().await.map_err(broken)? {
            if reply.len() + chunk.len() > self.output_cap() {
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

    async fn serve_gem(&self, env_id: String) -> Result<()> {
        let argv = ["python3", "-c", include_str!("server.py"), &PORT.to_string(), &env_id];
        let command = Command {
            program: Program::Argv(argv.map(String::from).into()),
            cwd: None,
            env: Env::new(),
            user: None,
            stdin: None,
            timeout: Some(MAKE_TIMEOUT),
            idempotency_key: None,
        };
        let outcome = self.execute(command).await?;
        let stderr = String::from_utf8_lossy(&outcome.stderr);
        let cause = match outcome.ending {
            Ending::Exited(0) => return Ok(()),
            Ending::Timeout => "it took too long",
            Ending::OutOfMemory => "out of memory",
            Ending::OutOfDisk => "out of disk",
            _ => stderr.lines().last().unwrap_or("python3 died"),
        };
        let image = &self.sandbox().image;
        Err(Error::invalid("env_id", format!("`{env_id}` could not be made on {image}: {cause}")))
    }
}
