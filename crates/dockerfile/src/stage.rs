//! What each instruction does to a stage.

use std::{collections::BTreeMap, path::Path};

use sandgate_archive::relative;
use sandgate_model::ImageConfig;
use serde_json::json;

use crate::{
    Action, Checked, Copy, Files, Glob, Need, Run, Selection, Source,
    instruction::{Command, CopyArguments, Instruction, SourceWord},
    planner::{Halt, Planner},
    words::Expander,
};

const DEFAULT_PATH: &str = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// Each `RUN` holds a copy of the variables.
const MAX_VARIABLE_BYTES: usize = 256 << 10;
const PORT_COST: usize = 128;
/// The sandbox agent sets these for a command's user, unless the call has them.
const USER_VARIABLES: [&str; 3] = ["HOME", "USER", "LOGNAME"];

#[derive(Clone)]
pub(crate) struct Stage {
    pub files: Files,
    pub config: ImageConfig,
    pub args: BTreeMap<String, String>,
    pub has_own_cmd: bool,
    /// The variables that a sandbox on `files` has by itself.
    base_env: Vec<String>,
    /// The folders of `WORKDIR` and `VOLUME`. The next step with work makes them, which saves a sandbox.
    folders: Vec<String>,
}

impl Stage {
    pub(crate) fn on(files: Files, mut config: ImageConfig) -> Self {
        let base_env = config.env.clone().unwrap_or_default();
        if config.variable("PATH").is_none() {
            config.env.get_or_insert_default().push(DEFAULT_PATH.into());
        }
        Self {
            files,
            config,
            args: BTreeMap::new(),
            has_own_cmd: false,
            base_env,
            folders: Vec::new(),
        }
    }

    pub(crate) fn before_from(args: BTreeMap<String, String>) -> Self {
        Self {
            args,
            config: ImageConfig::default(),
            ..Self::on(Files::Empty, ImageConfig::default())
        }
    }

    pub(crate) fn take_folders(&mut self) -> impl Iterator<Item = Action> + use<> {
        std::mem::take(&mut self.folders).into_iter().map(Action::MakeFolder)
    }

    /// Returns what the instruction does to the files, if anything.
    pub(crate) fn apply(
        &mut self,
        instruction: &Instruction,
        planner: &mut Planner,
    ) -> Result<Option<Action>, Halt> {
        let word = |stage: &Self, word: &str| stage.expand(planner, |it| it.word(word));
        // All words of one instruction see the variables as they were before it.
        let pairs = |pairs: &[(String, String)]| -> Checked<Vec<_>> {
            pairs.iter().map(|(name, value)| Ok((word(self, name)?, word(self, value)?))).collect()
        };
        match instruction {
            Instruction::From(_) => return Err("FROM cannot be used here".to_owned().into()),
            Instruction::Run(command, mounts) => {
                return self.run(command, mounts, planner).map(Some);
            }
            Instruction::Copy(arguments) => return self.copy(arguments, planner).map(Some),
            Instruction::Arg(declared) => return self.declare(declared, planner).map(|()| None),
            Instruction::Env(given) => {
                pairs(given)?
                    .into_iter()
                    .for_each(|(name, value)| self.config.set_variable(&name, &value));
                self.check_variables()?;
            }
            Instruction::Label(given) => {
                let labels = pairs(given)?.into_iter().map(|(name, value)| (name, value.into()));
                self.config.labels.get_or_insert_default().extend(labels);
            }
            Instruction::Cmd(command) => {
                (self.config.cmd, self.has_own_cmd) = (Some(self.argv(command)), true)
            }
            Instruction::Entrypoint(command) => {
                self.config.entrypoint = Some(self.argv(command));
                self.config.cmd.take_if(|_| !self.has_own_cmd);
            }
            Instruction::Shell(shell) => self.config.shell = Some(shell.clone()),
            Instruction::Workdir(path) => {
                let path = self.absolute(&word(self, path)?);
                planner.budget.spend(path.len())?;
                self.folders.push(path.clone());
                self.config.working_dir = Some(path);
            }
            Instruction::User(user) => self.config.user = Some(word(self, user)?),
            Instruction::Expose(words) => {
                for text in words {
                    for port in word(self, text)?.split_whitespace() {
                        let ports = ports(port).ok_or_else(|| format!("`{port}` is not a port"))?;
                        planner.budget.spend(ports.len() * PORT_COST)?;
                        self.config
                            .exposed_ports
                            .get_or_insert_default()
                            .extend(ports.map(|it| (it, json!({}))));
                    }
                }
            }
            Instruction::Volume(paths) => {
                for path in paths {
                    let path = word(self, path)?;
                    self.folders.push(self.absolute(&format!("/{path}")));
                    self.config.volumes.get_or_insert_default().insert(path, json!({}));
                }
            }
            Instruction::StopSignal(signal) => self.config.stop_signal = Some(word(self, signal)?),
            Instruction::Healthcheck(check) => self.config.healthcheck = Some(check.clone()),
            Instruction::Maintainer(name) => self.config.author = Some(name.clone()),
            Instruction::OnBuild(text) => {
                self.config.on_build.get_or_insert_default().push(text.clone())
            }
        }
        Ok(None)
    }

    /// An `ENV` wins over an `ARG` of the same name.
    fn expand(
        &self,
        planner: &Planner,
        work: impl FnOnce(&Expander) -> Checked<String>,
    ) -> Checked<String> {
        let look_up =
            |name: &str| self.config.variable(name).or(self.args.get(name).map(String::as_str));
        work(&Expander { escape: planner.escape, look_up: &look_up, budget: &planner.budget })
    }

    fn declare(
        &mut self,
        declared: &[(String, Option<String>)],
        planner: &mut Planner,
    ) -> Result<(), Halt> {
        for (name, default) in declared {
            let default = default
                .as_ref()
                .map(|word| self.expand(planner, |it| it.word(word)))
                .transpose()?;
            let given = planner.inputs.args.get(name).cloned();
            let value = given.or(default).or_else(|| planner.global_args.get(name).cloned());
            self.args.extend(value.map(|value| (name.clone(), value)));
            planner.declared_args.insert(name.clone());
        }
        Ok(self.check_variables()?)
    }

    fn check_variables(&self) -> Checked<()> {
        let args = self.args.iter().flat_map(|(name, value)| [name, value]);
        let bytes: usize = self.config.env.iter().flatten().chain(args).map(String::len).sum();
        let fits = (bytes <= MAX_VARIABLE_BYTES).then_some(());
        fits.ok_or_else(|| "the variables take more than 256 KiB together".into())
    }

    fn argv(&self, command: &Command) -> Vec<String> {
        match command {
            Command::Exec(argv) => argv.clone(),
            Command::Script(script) => {
                let first = script.lines().next().unwrap_or_default()[2..].trim();
                first.splitn(2, char::is_whitespace).map(|word| word.trim().into()).collect()
            }
            Command::Shell(script) => {
                let shell = self.config.shell.clone().filter(|shell| !shell.is_empty());
                [shell.unwrap_or_else(|| vec!["/bin/sh".into(), "-c".into()]), vec![script.clone()]]
                    .concat()
            }
        }
    }

    fn run(&self, command: &Command, mounts: &[String], planner: &Planner) -> Result<Action, Halt> {
        let argv = self.argv(command);
        let script =
            if let Command::Script(script) = command { Some(script.clone()) } else { None };
        let mut folders = vec![(self.absolute(""), "0:0".to_owned())];
        for mount in mounts {
            let options = self.expand(planner, |it| it.word(mount))?;
            let option = |name: &str| {
                options.split(',').find_map(|it| it.strip_prefix(name)?.strip_prefix('='))
            };
            let target = ["target", "dst", "destination"].into_iter().find_map(option);
            let target = target.ok_or_else(|| "the cache mount has no `target`".to_owned())?;
            let [user, group] = ["uid", "gid"].map(|name| option(name).unwrap_or("0"));
            folders.push((self.absolute(target), format!("{user}:{group}")));
        }
        let mut env = self.args.clone();
        for variable in self.config.env.iter().flatten() {
            let (name, value) = variable.split_once('=').unwrap_or((variable, ""));
            env.remove(name);
            if USER_VARIABLES.contains(&name) || !self.base_env.contains(variable) {
                env.insert(name.into(), value.into());
            }
        }
        planner.budget.spend(folders.iter().map(|(path, _)| path.len()).sum())?;
        let user = self.config.user().unwrap_or("0").into();
        let texts = env.iter().flat_map(|(name, value)| [name, value]).chain(&argv).chain(&script);
        planner.budget.spend(texts.map(|text| text.len() + size_of::<String>()).sum())?;
        Ok(Action::Run(Run { argv, script, env, user, folder: self.absolute(""), folders }))
    }

    fn copy(&self, arguments: &CopyArguments, planner: &Planner) -> Result<Action, Halt> {
        let word = |word: &String| self.expand(planner, |it| it.word(word));
        let context = &planner.inputs.context;
        let (mut selection, mut patterns) = (Selection::default(), Vec::new());
        let written = word(&arguments.destination)?;
        let is_folder = ["", ".", ".."].contains(&written.rsplit('/').next().unwrap_or_default());
        for source in &arguments.sources {
            let path = match source {
                SourceWord::Path(path) => word(path)?,
                SourceWord::Heredoc(it) => {
                    let text = if it.expands {
                        self.expand(planner, |by| by.text(&it.body))?
                    } else {
                        it.body.clone()
                    };
                    selection.add_text(it.name.clone(), text);
                    continue;
                }
            };
            let is_url = path.starts_with("http://") || path.starts_with("https://");
            let without_query = path.split(['?', '#']).next().unwrap_or_default();
            if path.starts_with("git@") || (is_url && without_query.ends_with(".git")) {
                return Err("a Git repository cannot be added; clone it in a RUN"
                    .to_owned()
                    .into());
            } else if is_url && !arguments.is_add {
                return Err("COPY takes no URL; use ADD".to_owned().into());
            } else if is_url {
                let name = without_query
                    .split('/')
                    .skip(3)
                    .last()
                    .filter(|name| !["", ".", ".."].contains(name));
                let name = name.or((!is_folder).then_some("download"));
                let name =
                    name.ok_or_else(|| format!("`{path}` names no file, so the destination must"))?;
                let node = context
                    .downloads
                    .get(&path)
                    .ok_or_else(|| Halt::Needs(Need::Url(path.clone())))?;
                selection.add_file(name, node.clone());
            } else if arguments.from.is_some() {
                path.split('/').try_for_each(|part| Glob::of(part).map(drop))?;
                patterns.push(self.absolute(&format!("/{path}")));
            } else {
                selection.add_matches(context, &path, arguments.is_add, &planner.budget)?;
            }
        }
        let mode = |text: String| {
            let mode = u32::from_str_radix(&text, 8).ok().filter(|mode| *mode <= 0o7777);
            mode.ok_or_else(|| format!("`--chmod={text}` must be an octal number, such as 755"))
        };
        Ok(Action::Copy(Copy {
            source: if arguments.from.is_some() {
                Source::Patterns(patterns)
            } else {
                Source::Context(selection)
            },
            destination: self.absolute(&written) + if is_folder { "/" } else { "" },
            owner: arguments
                .chown
                .as_ref()
                .map(word)
                .transpose()?
                .filter(|owner| !owner.is_empty()),
            mode: arguments.chmod.as_ref().map(|text| mode(word(text)?)).transpose()?,
        }))
    }

    /// Resolves a path against the working folder, and removes its `.` and `..`.
    fn absolute(&self, path: &str) -> String {
        let path = Path::new(self.config.working_dir().unwrap_or("/")).join(path);
        format!("/{}", relative(&path).display())
    }
}

/// Reads `[HOST:]FIRST[-LAST][/PROTOCOL]`.
fn ports(text: &str) -> Option<impl ExactSizeIterator<Item = String> + use<>> {
    let (range, protocol) = text.split_once('/').unwrap_or((text, "tcp"));
    let (range, protocol) = (range.rsplit(':').next()?, protocol.to_lowercase());
    let (first, last) = range.split_once('-').unwrap_or((range, range));
    let range = first.parse::<u16>().ok()?..=last.parse().ok()?;
    let is_valid = !range.is_empty() && ["tcp", "udp", "sctp"].contains(&protocol.as_str());
    is_valid.then(|| range.map(move |port| format!("{port}/{protocol}")))
}
