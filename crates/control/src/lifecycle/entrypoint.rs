//! Runs an image's own command, as the background process with the tag `main`.

use std::time::Duration;

use sandgate_backends::{BackendError, Launch, Progress};
use sandgate_link::{
    Link, LinkError, RefusalKind,
    calls::{CallId, Env, Input, ProcessSpec, Program, Selector, StartProcess, WaitProcess},
};
use sandgate_model::Sandbox;

use crate::backends::ConfiguredBackend;

const TAG: &str = "main";

pub(super) async fn find(
    backend: &ConfiguredBackend,
    launch: &Launch,
    progress: &Progress,
) -> Result<Vec<String>, BackendError> {
    let described =
        backend.driver.describe(&launch.source, launch.owner.as_deref(), progress).await?;
    let none =
        || BackendError::permanent("`entrypoint` is set, but the image has no ENTRYPOINT or CMD");
    Some(described.config.command()).filter(|command| !command.is_empty()).ok_or_else(none)
}

/// Does nothing if the process has been started already, as after a pause that keeps processes.
pub(super) async fn start(link: &Link, sandbox: &Sandbox) -> Result<(), LinkError> {
    let Some(command) = sandbox.terms.command.clone() else { return Ok(()) };
    match link.call(&WaitProcess { process: Selector::Tag(TAG.into()), wait: Duration::ZERO }).await
    {
        Err(LinkError::Refused(refusal)) if refusal.kind == RefusalKind::NotFound => {}
        found => return found.map(drop),
    }
    let spec = ProcessSpec {
        program: Program::Argv(command),
        cwd: None,
        env: Env::new(),
        user: None,
        tag: Some(TAG.into()),
        input: Input::Nothing,
        timeout: None,
    };
    let once = CallId { id: rand::random(), chosen_by_caller: false, first_sent: None };
    link.call(&StartProcess { once, spec, await_reader: false }).await.map(drop)
}
