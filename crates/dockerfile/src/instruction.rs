//! A Dockerfile's instructions, with everything checked that does not depend on a variable.

use jiff::SignedDuration;
use parse_dockerfile::{
    self as syntax, Flag, HealthcheckArguments, JsonOrStringArray, UnescapedString,
};
use serde_json::{Value, json};

use crate::{
    Checked, Error, at_line,
    lines::{self, Heredoc, Line},
    words,
};

const MAX_INSTRUCTIONS: usize = 1000;
const MAX_STAGES: usize = 100;

pub struct Dockerfile {
    pub(crate) escape: char,
    /// The `ARG`s before the first `FROM`.
    pub(crate) preamble: Vec<Statement>,
    pub(crate) stages: Vec<StageSource>,
}

pub(crate) struct StageSource {
    pub line: usize,
    pub text: String,
    pub from: From,
    pub statements: Vec<Statement>,
}

pub(crate) struct Statement {
    pub line: usize,
    pub text: String,
    pub instruction: Instruction,
}

/// Words are as they were written, with their quotes and variables.
pub(crate) enum Instruction {
    From(From),
    Arg(Vec<(String, Option<String>)>),
    Env(Vec<(String, String)>),
    Label(Vec<(String, String)>),
    /// With the options of each cache mount.
    Run(Command, Vec<String>),
    Cmd(Command),
    Entrypoint(Command),
    Shell(Vec<String>),
    Copy(CopyArguments),
    Workdir(String),
    User(String),
    Expose(Vec<String>),
    Volume(Vec<String>),
    StopSignal(String),
    Healthcheck(Value),
    Maintainer(String),
    OnBuild(String),
}

pub(crate) struct From {
    pub image: String,
    /// In lower case.
    pub name: Option<String>,
    pub platform: Option<String>,
}

pub(crate) enum Command {
    Exec(Vec<String>),
    Shell(String),
    /// A here-document that begins with `#!`.
    Script(String),
}

pub(crate) struct CopyArguments {
    pub is_add: bool,
    pub sources: Vec<SourceWord>,
    pub destination: String,
    pub from: Option<String>,
    pub chown: Option<String>,
    pub chmod: Option<String>,
}

pub(crate) enum SourceWord {
    Path(String),
    Heredoc(Heredoc),
}

impl Dockerfile {
    pub fn parse(text: &str) -> Result<Self, Error> {
        let (escape, statements) = parse_statements(text)?;
        let mut this = Self { escape, preamble: Vec::new(), stages: Vec::new() };
        for statement in statements {
            let number = statement.line;
            let refuse = |cause: String| Err(at_line(number)(cause));
            match statement {
                Statement { instruction: Instruction::From(from), line, text } => {
                    if this.stages.len() == MAX_STAGES {
                        return refuse(format!("a Dockerfile may have {MAX_STAGES} stages"));
                    }
                    if let Some(name) =
                        from.name.as_ref().filter(|it| this.stage_named(it).is_some())
                    {
                        return refuse(format!("there is already a stage `{name}`"));
                    }
                    this.stages.push(StageSource { line, text, from, statements: Vec::new() });
                }
                _ => match (this.stages.last_mut(), &statement.instruction) {
                    (Some(stage), _) => stage.statements.push(statement),
                    (None, Instruction::Arg(_)) => this.preamble.push(statement),
                    (None, _) => return refuse("only ARG may come before the first FROM".into()),
                },
            }
        }
        if this.stages.is_empty() {
            Err(Error::File("the Dockerfile has no FROM".into()))
        } else {
            Ok(this)
        }
    }

    pub(crate) fn stage_named(&self, name: &str) -> Option<usize> {
        let name = Some(name.to_lowercase());
        self.stages.iter().position(|stage| stage.from.name == name)
    }
}

pub(crate) fn parse_statements(text: &str) -> Result<(char, Vec<Statement>), Error> {
    let (escape, lines) = lines::split(text)?;
    if let Some(extra) = lines.get(MAX_INSTRUCTIONS) {
        let cause = format!("a Dockerfile may have {MAX_INSTRUCTIONS} instructions");
        return Err(at_line(extra.number)(cause));
    }
    let statement = |line: Line| {
        let instruction = parse_line(&line, escape).map_err(at_line(line.number))?;
        Ok(Statement { line: line.number, text: line.text, instruction })
    };
    Ok((escape, lines.into_iter().map(statement).collect::<Result<_, _>>()?))
}

fn parse_line(line: &Line, escape: char) -> Checked<Instruction> {
    // The library refuses this usual way to clear the base image's entrypoint.
    if line.text.split_whitespace().collect::<String>().eq_ignore_ascii_case("ENTRYPOINT[]") {
        return Ok(Instruction::Entrypoint(Command::Exec(Vec::new())));
    }
    // The library takes only whole files, and must not see a here-document.
    let start = format!("# escape={escape}\nFROM scratch\n");
    let mut file = start.clone() + &line.text;
    for Heredoc { span, .. } in &line.heredocs {
        file.replace_range(
            start.len() + span.start..start.len() + span.end,
            &"_".repeat(span.len()),
        );
    }
    let parsed = syntax::parse(&file)
        .map_err(|error| format!("{error:#}").replace('\u{a0}', "<no-break space>"))?;
    let instruction = parsed.instructions.get(1).ok_or("expected an instruction")?;
    Converter { line, escape, offset: start.len() }.convert(instruction)
}

fn keyword(line: &str) -> String {
    line.split_whitespace().next().unwrap_or_default().to_uppercase()
}

/// Turns the library's form of an instruction into ours.
struct Converter<'a> {
    line: &'a Line,
    escape: char,
    /// Where the line begins in the text that the library has read.
    offset: usize,
}

impl Converter<'_> {
    fn convert(&self, instruction: &syntax::Instruction) -> Checked<Instruction> {
        use syntax::Instruction as Parsed;
        Ok(match instruction {
            Parsed::From(from) => {
                let [platform] = flags(&from.options, ["platform"])?;
                let name = from.as_.as_ref().map(|(_, name)| name.value.to_lowercase());
                Instruction::From(From { image: text(&from.image), name, platform })
            }
            Parsed::Arg(arg) => {
                let pair = |word: &str| match word.split_once('=') {
                    Some((name, default)) => (name.to_owned(), Some(default.to_owned())),
                    None => (word.to_owned(), None),
                };
                let words = words::split(&arg.arguments.value, self.escape);
                Instruction::Arg(words.into_iter().map(pair).collect())
            }
            Parsed::Env(env) => Instruction::Env(self.pairs(&env.arguments.value)?),
            Parsed::Label(label) => Instruction::Label(self.pairs(&label.arguments.value)?),
            Parsed::Run(run) => self.run(run)?,
            Parsed::Cmd(cmd) => Instruction::Cmd(self.command(&cmd.arguments)),
            Parsed::Entrypoint(it) => Instruction::Entrypoint(self.command(&it.arguments)),
            Parsed::Shell(shell) => Instruction::Shell(texts(&shell.arguments)),
            Parsed::Copy(it) => self.copy(false, &it.options, &it.src, &it.dest)?,
            Parsed::Add(it) => self.copy(true, &it.options, &it.src, &it.dest)?,
            Parsed::Workdir(it) => Instruction::Workdir(text(&it.arguments)),
            Parsed::User(it) => Instruction::User(text(&it.arguments)),
            Parsed::Expose(it) => Instruction::Expose(texts(&it.arguments)),
            Parsed::Volume(it) => Instruction::Volume(match &it.arguments {
                JsonOrStringArray::Json(list) => texts(&list.value),
                JsonOrStringArray::String(list) => texts(list),
            }),
            Parsed::Stopsignal(it) => Instruction::StopSignal(text(&it.arguments)),
            Parsed::Healthcheck(it) => Instruction::Healthcheck(self.healthcheck(it)?),
            Parsed::Maintainer(it) => Instruction::Maintainer(text(&it.name)),
            Parsed::Onbuild(it) => match self.convert(&it.instruction)? {
                Instruction::From(_) | Instruction::Maintainer(_) | Instruction::OnBuild(_) => {
                    return Err("this cannot follow ONBUILD".into());
                }
                _ => {
                    let rest = self.line.text_with_heredocs(it.onbuild.span.end - self.offset);
                    Instruction::OnBuild(rest.trim_start().into())
                }
            },
            _ => return Err(format!("{} is not supported", keyword(&self.line.text))),
        })
    }

    /// Reads `NAME=value ...`, or the older `NAME value with spaces`.
    fn pairs(&self, text: &str) -> Checked<Vec<(String, String)>> {
        let words = words::split(text, self.escape);
        if words.first().is_some_and(|first| !first.contains('=')) {
            let (name, value) =
                text.split_once(char::is_whitespace).ok_or("expected NAME=value")?;
            return Ok(vec![(name.into(), value.trim().into())]);
        }
        let pair = |word: &str| match word.split_once('=') {
            Some((name, value)) if !name.is_empty() => Ok((name.into(), value.into())),
            _ => Err(format!("expected NAME=value, not `{word}`")),
        };
        words.into_iter().map(pair).collect()
    }

    fn command(&self, command: &syntax::Command) -> Command {
        match command {
            syntax::Command::Exec(list) => Command::Exec(texts(&list.value)),
            syntax::Command::Shell(it) => {
                Command::Shell(self.line.text_with_heredocs(it.span.start - self.offset))
            }
            _ => unreachable!("a command has two forms"),
        }
    }

    fn run(&self, run: &syntax::RunInstruction) -> Checked<Instruction> {
        let mut mounts = Vec::new();
        for flag in &run.options {
            let value = flag.value.as_ref().map(text).unwrap_or_default();
            let is_cache =
                value.split(',').any(|it| it == "type=cache") && !value.contains("from=");
            match &*flag.name.value {
                "mount" if is_cache => mounts.push(value),
                "network" if value == "default" => {}
                name => return Err(format!("`--{name}={value}` is not supported")),
            }
        }
        let command = match (&run.arguments, &self.line.heredocs[..]) {
            (syntax::Command::Shell(whole), [only]) if whole.value.len() == only.span.len() => {
                let form =
                    if only.body.starts_with("#!") { Command::Script } else { Command::Shell };
                form(only.body.clone())
            }
            _ => self.command(&run.arguments),
        };
        Ok(Instruction::Run(command, mounts))
    }

    fn copy(
        &self,
        is_add: bool,
        options: &[Flag],
        sources: &[syntax::Source],
        destination: &UnescapedString,
    ) -> Checked<Instruction> {
        let [chown, chmod, _link, from] = flags(options, ["chown", "chmod", "link", "from"])?;
        if is_add && from.is_some() {
            return Err("ADD takes no `--from`; use COPY".into());
        }
        let source = |source: &syntax::Source| {
            let syntax::Source::Path(word) = source else {
                return Err("a bad here-document".into());
            };
            let start = word.span.start - self.offset;
            Ok(match self.line.heredocs.iter().find(|it| it.span.start == start) {
                Some(_) if from.is_some() => return Err("a here-document takes no `--from`".into()),
                Some(heredoc) => SourceWord::Heredoc(heredoc.clone()),
                None => SourceWord::Path(text(word)),
            })
        };
        let (sources, destination) =
            (sources.iter().map(source).collect::<Checked<_>>()?, text(destination));
        Ok(Instruction::Copy(CopyArguments { is_add, sources, destination, from, chown, chmod }))
    }

    /// Gives the form that an image's configuration has.
    fn healthcheck(&self, check: &syntax::HealthcheckInstruction) -> Checked<Value> {
        let HealthcheckArguments::Cmd { arguments, .. } = &check.arguments else {
            return Ok(json!({"Test": ["NONE"]}));
        };
        let mut config = json!({"Test": match self.command(arguments) {
            Command::Exec(words) => [vec!["CMD".into()], words].concat(),
            Command::Shell(script) | Command::Script(script) => vec!["CMD-SHELL".into(), script],
        }});
        let names = ["retries", "interval", "timeout", "start-period", "start-interval"];
        let fields = ["Retries", "Interval", "Timeout", "StartPeriod", "StartInterval"];
        for (field, value) in fields.into_iter().zip(flags(&check.options, names)?) {
            let Some(value) = value else { continue };
            let number: Option<u64> = match field {
                "Retries" => value.parse().ok(),
                _ => {
                    value.parse().ok().and_then(|it: SignedDuration| it.as_nanos().try_into().ok())
                }
            };
            config[field] =
                json!(number.ok_or_else(|| format!("`{value}` is not a valid {field}"))?);
        }
        Ok(config)
    }
}

/// The values of the flags with these names. Any other flag is refused.
fn flags<const N: usize>(given: &[Flag], names: [&str; N]) -> Checked<[Option<String>; N]> {
    let mut values = [const { None }; N];
    for Flag { name, value, .. } in given {
        let index = names.iter().position(|known| *known == name.value);
        let index = index.ok_or_else(|| format!("`--{}` is not supported", name.value))?;
        values[index] = Some(value.as_ref().map(text).unwrap_or_default());
    }
    Ok(values)
}

fn text(word: &UnescapedString) -> String {
    word.value.to_string()
}

fn texts(words: &[UnescapedString]) -> Vec<String> {
    words.iter().map(text).collect()
}
