//! The steps of an E2B template. Unlike a Dockerfile's, their folders and variables depend on the
//! sandbox's accounts and shell, so they are worked out in the sandbox.

use std::path::Path;

use sandgate_dockerfile::{Files, Step, Work};
use sandgate_link::calls::{Env, Program};
use sandgate_model::{Login, check_text};
use serde::Serialize;

use super::builder::{Log, check_ending, run_command};
use crate::{
    Error, Result,
    sandbox::{Command, Handle},
    scheduler::StartRequest,
};

const MAX_STEPS: usize = 256;
/// The name of the one base in a recipe's steps.
pub(super) const BASE: &str = "base";

pub struct Recipe {
    /// Where the build starts from.
    pub base: StartRequest,
    /// Runs the steps, unless the base or a step names another.
    pub user: String,
    pub steps: Vec<BuildStep>,
    /// The index of the first step that must run even if it is cached.
    pub fresh_from: Option<usize>,
}

#[derive(Clone, Serialize)]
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

/// What one sandbox does: the recipe's settings so far, and then at most one command.
#[derive(Clone, Serialize)]
pub(super) struct RecipePart {
    user: String,
    login: Login,
    steps: Vec<BuildStep>,
}

impl Recipe {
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

    pub(super) fn changes_files(&self) -> bool {
        self.steps.iter().any(|step| matches!(step, BuildStep::Run { .. } | BuildStep::Folder(_)))
    }

    /// Gives a step for each of the recipe's, and one if it has none. The last always has work.
    pub(super) fn plan(&self) -> Vec<Step<RecipePart>> {
        let (mut on, mut settings) = (Files::Image(BASE.into()), Vec::new());
        let work = |on, steps| {
            let part =
                RecipePart { user: self.user.clone(), login: self.base.terms.login.clone(), steps };
            Work { on, from: None, actions: vec![part] }
        };
        let mut planned = Vec::new();
        for (index, step) in self.steps.iter().enumerate() {
            let is_command = matches!(step, BuildStep::Run { .. });
            let work = (is_command || index + 1 == self.steps.len()).then(|| {
                let steps = settings.iter().cloned().chain([step.clone()]).collect();
                work(std::mem::replace(&mut on, Files::Step(index)), steps)
            });
            planned.push(Step { title: format!("step {}: {}", index + 1, step.title()), work });
            settings.extend((!is_command).then(|| step.clone()));
        }
        if planned.is_empty() {
            planned
                .push(Step { title: "Starting the base".into(), work: Some(work(on, Vec::new())) });
        }
        planned
    }
}

impl BuildStep {
    /// Leaves out variables' values, since the log is stored.
    fn title(&self) -> String {
        match self {
            Self::Run { script, .. } => format!("RUN {script}"),
            Self::Env(pairs) => {
                pairs.iter().fold("ENV".into(), |title, (name, _)| title + " " + name)
            }
            Self::Folder(path) => format!("WORKDIR {path}"),
            Self::User(name) => format!("USER {name}"),
        }
    }
}

impl RecipePart {
    /// Returns the login that the steps leave.
    pub(super) async fn run(&self, handle: &Handle, log: &Log) -> Result<Login> {
        let (mut login, mut env) = (self.login.clone(), Env::new());
        for step in &self.steps {
            let account = handle.account(login.user.as_ref().unwrap_or(&self.user), true).await?;
            let folder = login.folder.clone().unwrap_or(account.home);
            let command = |argv: &[&str], env: &Env| Command {
                cwd: Some(folder.clone()),
                env: env.clone(),
                user: account.user.clone(),
                ..Command::new(Program::Argv(argv.iter().map(|word| word.to_string()).collect()))
            };
            match step {
                BuildStep::Run { script, user } => {
                    let command = command(&["/bin/bash", "-l", "-c", script], &env);
                    run_command(
                        handle,
                        Command { user: user.clone().or(command.user), ..command },
                        log,
                    )
                    .await?;
                }
                BuildStep::Env(pairs) => {
                    for (name, value) in pairs {
                        let outcome = handle
                            .execute(command(&["/bin/sh", "-c", &expanding(value)], &env))
                            .await?;
                        check_ending(outcome.ending)?;
                        env.insert(name.clone(), String::from_utf8_lossy(&outcome.stdout).into());
                    }
                }
                BuildStep::Folder(path) => {
                    let path = Path::new(&folder).join(path).display().to_string();
                    handle.make_folder(path.clone(), account.user.clone()).await?;
                    login.folder = Some(path);
                }
                BuildStep::User(name) => {
                    handle.account(name, true).await?;
                    login.user = Some(name.clone());
                }
            }
        }
        Ok(login)
    }
}

/// A script that prints `value` with its variables expanded, and runs nothing that is in it.
fn expanding(value: &str) -> String {
    let quoted =
        value.replace('\\', r"\\").replace('"', "\\\"").replace('`', r"\`").replace("$(", r"\$(");
    format!("printf %s \"{quoted}\"")
}
