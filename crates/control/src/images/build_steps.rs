//! What a template's build does inside its sandbox.

use std::{collections::VecDeque, path::Path};

use parking_lot::Mutex;
use sandgate_link::calls::{Ending, Env, Program};
use sandgate_model::{Login, TemplateId, check_text};
use tokio::sync::mpsc;

use crate::{
    Error, Result,
    sandbox::{Command, Handle},
    scheduler::StartRequest,
};

pub(super) const MAX_STEPS: usize = 256;
const KEPT_OUTPUTS: usize = 64;
const KEPT_OUTPUT_BYTES: usize = 2048;

pub struct Recipe {
    /// Where the build starts from.
    pub base: StartRequest,
    /// Runs the steps, unless the base or a step names another.
    pub user: String,
    pub steps: Vec<BuildStep>,
}

pub enum BuildStep {
    Run {
        script: String,
        user: Option<String>,
    },
    /// For the later steps alone. `$NAME` in a value is expanded.
    Env(Vec<(String, String)>),
    /// These two hold for the later steps, and become the template's login.
    Folder(String),
    User(String),
}

/// The end of what each recent failed step wrote. It is not in the record, since output is never stored.
#[derive(Default)]
pub(super) struct FailedOutputs(Mutex<VecDeque<(TemplateId, String)>>);

pub(super) type Log = mpsc::UnboundedSender<String>;

impl Recipe {
    /// Returns the login that the steps leave. `on_failure` gets the output of a step that fails.
    pub(super) async fn run(
        self,
        handle: &Handle,
        log: &Log,
        on_failure: impl Fn(&[u8]),
    ) -> Result<Login> {
        let (mut login, mut env) = (handle.sandbox().terms.login.clone(), Env::new());
        let count = self.steps.len();
        for (number, step) in (1..).zip(self.steps) {
            log.send(format!("step {number} of {count}")).ok();
            let account = handle.account(login.user.as_ref().unwrap_or(&self.user), true).await?;
            let folder = login.folder.clone().unwrap_or(account.home);
            let run = async |argv: &[&str], user: Option<&str>, env: &Env| {
                let command = Command {
                    cwd: Some(folder.clone()),
                    env: env.clone(),
                    user: user.map(String::from).or(account.user.clone()),
                    ..Command::new(Program::Argv(
                        argv.iter().map(|word| word.to_string()).collect(),
                    ))
                };
                let outcome = handle.execute(command).await?;
                let ending = match outcome.ending {
                    Ending::Exited(0) => return Ok(outcome.stdout),
                    Ending::Exited(status) => format!("exited with status {status}"),
                    Ending::OutOfMemory => "ran out of memory".to_owned(),
                    Ending::OutOfDisk => "ran out of disk".to_owned(),
                    _ => "was killed".to_owned(),
                };
                on_failure(&[outcome.stdout, outcome.stderr].concat());
                Err(Error::Invalid(format!("step {number} {ending}")))
            };
            match step {
                BuildStep::Run { script, user } => {
                    run(&["/bin/bash", "-l", "-c", &script], user.as_deref(), &env).await?;
                }
                BuildStep::Env(pairs) => {
                    for (name, value) in pairs {
                        let value = run(&["/bin/sh", "-c", &expanding(&value)], None, &env).await?;
                        env.insert(name, String::from_utf8_lossy(&value).into());
                    }
                }
                BuildStep::Folder(path) => {
                    let path = Path::new(&folder).join(path).display().to_string();
                    handle.make_folder(path.clone(), account.user.clone()).await?;
                    login.folder = Some(path);
                }
                BuildStep::User(name) => {
                    handle.account(&name, true).await?;
                    login.user = Some(name);
                }
            }
        }
        Ok(login)
    }

    pub(super) fn check(&self) -> Result<()> {
        if self.steps.len() > MAX_STEPS {
            return Err(Error::invalid("steps", format_args!("at most {MAX_STEPS}")));
        }
        for step in &self.steps {
            if let BuildStep::Folder(stored) | BuildStep::User(stored) = step {
                check_text("steps", stored)?;
            }
        }
        self.base.check()
    }
}

impl FailedOutputs {
    pub(super) fn of(&self, id: &TemplateId) -> Option<String> {
        self.0.lock().iter().find(|(failed, _)| failed == id).map(|(_, output)| output.clone())
    }

    pub(super) fn keep(&self, id: &TemplateId, output: &[u8]) {
        let end =
            String::from_utf8_lossy(&output[output.len().saturating_sub(KEPT_OUTPUT_BYTES)..]);
        let mut outputs = self.0.lock();
        outputs.push_front((id.clone(), end.trim().to_owned()));
        outputs.truncate(KEPT_OUTPUTS);
    }
}

/// A script that prints `value` with its variables expanded, and runs nothing that is in it.
fn expanding(value: &str) -> String {
    let quoted =
        value.replace('\\', r"\\").replace('"', "\\\"").replace('`', r"\`").replace("$(", r"\$(");
    format!("printf %s \"{quoted}\"")
}
