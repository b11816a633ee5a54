//! Splits a Dockerfile into instructions, each joined into one line and with its here-documents.
//!
//! The parsing library knows a here-document only directly after `RUN`, so it is given one line at a time.

use std::ops::Range;

use crate::{Checked, Error, at_line};

pub(crate) struct Line {
    pub number: usize,
    pub text: String,
    pub heredocs: Vec<Heredoc>,
}

#[derive(Clone)]
pub(crate) struct Heredoc {
    /// Where `<<NAME` is in the line.
    pub span: Range<usize>,
    pub name: String,
    /// False if the name is quoted.
    pub expands: bool,
    /// Without leading tabs, after `<<-`.
    pub body: String,
    strips_tabs: bool,
}

/// Also returns the escape character.
pub(crate) fn split(text: &str) -> Result<(char, Vec<Line>), Error> {
    let text = text.trim_start_matches('\u{feff}');
    let escape = escape_character(text)?;
    let is_content =
        |(_, line): &(usize, &str)| line.trim_start().chars().next().is_some_and(|c| c != '#');
    let (mut physical, mut lines) = ((1..).zip(text.lines()), Vec::new());
    while let Some((number, first)) = physical.find(is_content) {
        let (mut text, mut next) = (String::new(), Some(first.trim_start()));
        while let Some(part) = next {
            let continued = part.trim_end_matches([' ', '\t']).strip_suffix(escape);
            text += continued.unwrap_or(part);
            next = continued.and_then(|_| physical.find(is_content)).map(|(_, line)| line);
        }
        text.truncate(text.trim_end().len());
        let mut heredocs = find_heredocs(&text);
        for heredoc in &mut heredocs {
            heredoc.read(physical.by_ref().map(|(_, line)| line)).map_err(at_line(number))?;
        }
        lines.push(Line { number, text, heredocs });
    }
    Ok((escape, lines))
}

/// Reads the parser directives, which come before everything else.
fn escape_character(text: &str) -> Result<char, Error> {
    let mut escape = '\\';
    let directives = text.lines().map_while(|line| line.trim().strip_prefix('#')?.split_once('='));
    for (number, (name, value)) in (1..).zip(directives) {
        match (name.trim().to_lowercase().as_str(), value.trim()) {
            ("escape", "`") => escape = '`',
            ("escape", "\\") | ("check", _) => {}
            ("syntax", name)
                if name.trim_start_matches("docker.io/").starts_with("docker/dockerfile") => {}
            (known @ ("escape" | "syntax"), other) => {
                return Err(at_line(number)(format!("`{known}={other}` is not supported")));
            }
            _ => break,
        }
    }
    Ok(escape)
}

fn find_heredocs(line: &str) -> Vec<Heredoc> {
    let keyword = line.split_whitespace().find(|word| !word.eq_ignore_ascii_case("ONBUILD"));
    if !["RUN", "COPY", "ADD"].contains(&keyword.unwrap_or_default().to_uppercase().as_str()) {
        return Vec::new();
    }
    let (bytes, mut found) = (line.as_bytes(), Vec::new());
    let (mut at, mut quote, mut in_arithmetic) = (0, None, false);
    while at < bytes.len() {
        match (quote, &bytes[at..]) {
            (None | Some(b'"'), [b'\\', ..]) => at += 1,
            (Some(open), [byte, ..]) if *byte == open => quote = None,
            (Some(_), _) => {}
            (None, [open @ (b'"' | b'\''), ..]) => quote = Some(*open),
            (None, [b' ', b'#', ..]) => break,
            (None, [b'(', b'(', ..]) => in_arithmetic = true,
            (None, [b')', b')', ..]) => in_arithmetic = false,
            (None, [b'<', b'<', b'<', ..]) => at += 2,
            (None, [b'<', b'<', ..]) if !in_arithmetic => {
                found.extend(Heredoc::at(line, at));
                at = found.last().map_or(0, |it: &Heredoc| it.span.end - 1).max(at + 1);
            }
            _ => {}
        }
        at += 1;
    }
    found
}

impl Heredoc {
    fn at(line: &str, start: usize) -> Option<Self> {
        let rest = &line[start + 2..];
        let strips_tabs = rest.starts_with('-');
        let rest = rest[usize::from(strips_tabs)..].trim_start();
        let word = rest.split(|c: char| c.is_whitespace() || ";|&<>()".contains(c)).next()?;
        let name = word.replace(['"', '\'', '\\'], "");
        let span = start..line.len() - rest.len() + word.len();
        let expands = name == word;
        (!name.is_empty()).then_some(Self { span, name, expands, body: String::new(), strips_tabs })
    }

    fn read<'a>(&mut self, lines: impl Iterator<Item = &'a str>) -> Checked<()> {
        for line in lines {
            let line = if self.strips_tabs { line.trim_start_matches('\t') } else { line };
            if line == self.name {
                return Ok(());
            }
            self.body.extend([line, "\n"]);
        }
        Err(format!("the here-document has no line `{}` that ends it", self.name))
    }
}

impl Line {
    /// The line from byte `start` on, followed by its here-documents.
    pub(crate) fn text_with_heredocs(&self, start: usize) -> String {
        let bodies = self.heredocs.iter().flat_map(|it| ["\n", &it.body, &it.name]);
        [&self.text[start..]].into_iter().chain(bodies).collect()
    }
}
