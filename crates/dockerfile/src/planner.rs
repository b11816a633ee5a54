//! Plans the stages that the target needs.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use sandgate_model::{ImageConfig, architecture};

use crate::{
    Action, Checked, Context, Dockerfile, Error, Files, Plan, Source, Step, Work, at_line,
    budget::Budget,
    instruction::{CopyArguments, Instruction, Statement, parse_statements},
    stage::Stage,
    words::Expander,
};

/// What a step counts for in the budget, so that `ONBUILD` cannot make more than a few thousand.
const STEP_COST: usize = 16 << 10;
/// Build arguments that reach every `RUN` without an `ARG`, also in lower case.
const PROXY_ARGS: [&str; 5] = ["HTTP_PROXY", "HTTPS_PROXY", "FTP_PROXY", "NO_PROXY", "ALL_PROXY"];

pub struct Inputs {
    pub context: Context,
    pub args: BTreeMap<String, String>,
    /// The stage to build, if not the last.
    pub target: Option<String>,
    /// The configurations of the images that planning has asked for.
    pub images: HashMap<String, ImageConfig>,
}

pub enum Unplanned {
    /// Add this to the [`Inputs`], and plan again. The first need is the target's base image, if it has one.
    Needs {
        line: usize,
        need: Need,
    },
    Invalid(Error),
}

pub enum Need {
    Image(String),
    /// For [`Context::add_download`].
    Url(String),
}

/// [`Unplanned`] without its line.
pub(crate) enum Halt {
    Needs(Need),
    Invalid(String),
    Elsewhere(Unplanned),
}

impl From<String> for Halt {
    fn from(cause: String) -> Self {
        Self::Invalid(cause)
    }
}

impl Halt {
    fn at(line: usize) -> impl FnOnce(Self) -> Unplanned {
        move |halt| match halt {
            Self::Needs(need) => Unplanned::Needs { line, need },
            Self::Invalid(cause) => Unplanned::Invalid(at_line(line)(cause)),
            Self::Elsewhere(unplanned) => unplanned,
        }
    }
}

pub(crate) struct Planner<'a> {
    file: &'a Dockerfile,
    pub inputs: &'a Inputs,
    pub escape: char,
    pub budget: Budget,
    /// The `ARG`s from before the first `FROM`, and the automatic ones.
    pub global_args: BTreeMap<String, String>,
    pub declared_args: BTreeSet<String>,
    planned: HashMap<usize, Stage>,
    steps: Vec<Step<Action>>,
}

impl Dockerfile {
    /// Leaves out the stages that the target does not need.
    pub fn plan(&self, inputs: &Inputs) -> Result<Plan, Unplanned> {
        let target = match &inputs.target {
            Some(name) => self.stage_named(name).ok_or_else(|| {
                Unplanned::Invalid(Error::File(format!("the Dockerfile has no stage `{name}`")))
            })?,
            None => self.stages.len() - 1,
        };
        let mut planner = Planner {
            file: self,
            inputs,
            escape: self.escape,
            budget: Budget::default(),
            global_args: platform_args(),
            declared_args: BTreeSet::new(),
            planned: HashMap::new(),
            steps: Vec::new(),
        };
        let mut preamble = Stage::before_from(planner.global_args.clone());
        for statement in &self.preamble {
            let applied = preamble.apply(&statement.instruction, &mut planner);
            applied.map_err(Halt::at(statement.line))?;
        }
        planner.global_args = preamble.args;

        let mut stage = planner.stage(target)?;
        planner.make_folders(&mut stage);
        let configure = vec![Action::Configure(stage.config.clone().into())];
        planner.push(
            "Saving the image".into(),
            Some(Work { on: stage.files, from: None, actions: configure }),
        );
        let Planner { mut steps, declared_args, .. } = planner;
        for action in
            steps.iter_mut().flat_map(|step| &mut step.work).flat_map(|it| &mut it.actions)
        {
            if let Action::Copy(copy) = action
                && let Source::Context(selection) = &mut copy.source
            {
                selection.compute_digest(&inputs.context);
            }
        }
        let is_unused = |name: &&String| !declared_args.contains(*name) && !is_proxy_arg(name);
        Ok(Plan {
            steps,
            config: stage.config,
            unused_args: inputs.args.keys().filter(is_unused).cloned().collect(),
        })
    }
}

impl Planner<'_> {
    fn stage(&mut self, index: usize) -> Result<Stage, Unplanned> {
        if let Some(planned) = self.planned.get(&index) {
            return Ok(planned.clone());
        }
        let source = &self.file.stages[index];
        let mut stage = self.base(index).map_err(Halt::at(source.line))?;
        // The stages that it copies from come first, so that the log has each stage in one piece.
        for Statement { line, instruction, .. } in &source.statements {
            self.source_of(instruction, index).map_err(Halt::at(*line))?;
        }
        let blank = || Work {
            on: Files::Empty,
            from: None,
            actions: vec![Action::Configure(Box::default())],
        };
        let work = (stage.files == Files::Empty).then(blank);
        stage.files = self.push(title(source.line, &source.text), work).unwrap_or(stage.files);

        let triggers = stage.config.on_build.take().unwrap_or_default().join("\n");
        let bad_trigger =
            |error| Halt::at(source.line)(format!("the base's ONBUILD, {error}").into());
        for trigger in parse_statements(&triggers).map_err(bad_trigger)?.1 {
            let trigger = Statement {
                line: source.line,
                text: format!("ONBUILD {}", trigger.text),
                ..trigger
            };
            self.statement(&mut stage, &trigger, index).map_err(Halt::at(source.line))?;
        }
        for statement in &source.statements {
            self.statement(&mut stage, statement, index).map_err(Halt::at(statement.line))?;
        }
        Ok(self.planned.entry(index).or_insert(stage).clone())
    }

    fn base(&mut self, index: usize) -> Result<Stage, Halt> {
        let from = &self.file.stages[index].from;
        if let Some(platform) = &from.platform {
            let (platform, own) =
                (self.expand_globally(platform)?, format!("linux/{}", architecture()));
            let in_full = format!("linux/{}", platform.trim_start_matches("linux/"));
            let spelt_alike = in_full.replace("x86_64", "amd64").replace("aarch64", "arm64");
            if !platform.is_empty() && !spelt_alike.starts_with(&own) {
                return Err(format!("this gateway builds for {own}, not {platform}").into());
            }
        }
        let name = self.expand_globally(&from.image)?;
        let mut stage = match self.file.stage_named(&name).filter(|earlier| *earlier < index) {
            Some(earlier) => self.stage(earlier).map_err(Halt::Elsewhere)?,
            None if name == "scratch" => Stage::on(Files::Empty, ImageConfig::default()),
            None => Stage::on(Files::Image(name.clone()), self.image(name)?),
        };
        self.budget.spend(serde_json::to_vec(&stage.config).map_or(0, |json| json.len()))?;
        stage.has_own_cmd = false;
        let proxies = self.inputs.args.iter().filter(|(name, _)| is_proxy_arg(name));
        stage.args.extend(proxies.map(|(name, value)| (name.clone(), value.clone())));
        Ok(stage)
    }

    fn image(&self, name: String) -> Result<ImageConfig, Halt> {
        match self.inputs.images.get(&name) {
            Some(config) => Ok(config.clone()),
            None if name.is_empty() => Err("the image's name is empty".to_owned().into()),
            None => Err(Halt::Needs(Need::Image(name))),
        }
    }

    /// The files that a `COPY --from` in the stage `index` reads.
    fn source_of(
        &mut self,
        instruction: &Instruction,
        index: usize,
    ) -> Result<Option<Files>, Halt> {
        let Instruction::Copy(CopyArguments { from: Some(from), .. }) = instruction else {
            return Ok(None);
        };
        let name = self.expand_globally(from)?;
        match self.file.stage_named(&name).or(name.parse().ok()) {
            Some(earlier) if earlier < index => {
                let planned = self.planned.remove(&earlier).map_or_else(|| self.stage(earlier), Ok);
                let mut stage = planned.map_err(Halt::Elsewhere)?;
                self.make_folders(&mut stage);
                Ok(Some(self.planned.entry(earlier).insert_entry(stage).get().files.clone()))
            }
            Some(_) => Err(format!("the stage `{name}` must come before this one").into()),
            None => self.image(name.clone()).map(|_| Some(Files::Image(name))),
        }
    }

    fn statement(
        &mut self,
        stage: &mut Stage,
        statement: &Statement,
        index: usize,
    ) -> Result<(), Halt> {
        self.budget.spend(STEP_COST + statement.text.len())?;
        let from = self.source_of(&statement.instruction, index)?;
        let work = stage.apply(&statement.instruction, self)?.map(|action| {
            let actions = stage.take_folders().chain([action]).collect();
            Work { on: stage.files.clone(), from, actions }
        });
        if let Some(files) = self.push(title(statement.line, &statement.text), work) {
            stage.files = files;
        }
        Ok(())
    }

    /// Adds a step for the folders that no later step of the stage has made.
    fn make_folders(&mut self, stage: &mut Stage) {
        let actions = Vec::from_iter(stage.take_folders());
        if !actions.is_empty() {
            let work = Work { on: stage.files.clone(), from: None, actions };
            stage.files = self.push("Making folders".into(), Some(work)).unwrap_or(Files::Empty);
        }
    }

    /// Returns the files that the step leaves, if it has work.
    fn push(&mut self, title: String, work: Option<Work<Action>>) -> Option<Files> {
        let files = work.as_ref().map(|_| Files::Step(self.steps.len()));
        self.steps.push(Step { title, work });
        files
    }

    fn expand_globally(&self, word: &str) -> Checked<String> {
        let look_up = |name: &str| self.global_args.get(name).map(String::as_str);
        Expander { escape: self.escape, look_up: &look_up, budget: &self.budget }.word(word)
    }
}

fn title(line: usize, text: &str) -> String {
    format!("line {line}: {text}")
}

fn is_proxy_arg(name: &str) -> bool {
    PROXY_ARGS.contains(&name.to_uppercase().as_str())
}

/// The arguments that BuildKit defines by itself.
fn platform_args() -> BTreeMap<String, String> {
    let platform = format!("linux/{}", architecture());
    let values = [("PLATFORM", platform.as_str()), ("OS", "linux"), ("ARCH", architecture())];
    let both = |(name, value): (&str, &str)| {
        ["BUILD", "TARGET"].map(|it| (format!("{it}{name}"), value.into()))
    };
    values.into_iter().flat_map(both).collect()
}
