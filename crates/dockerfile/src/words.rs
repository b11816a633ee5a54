//! Quotes and variables in an instruction's words. They follow rules of Docker's own, not a shell's.

use std::{iter::Peekable, str::Chars};

use crate::{Checked, budget::Budget};

/// Limits `${A:-${B:-...}}`.
const MAX_NESTING: usize = 32;

pub(crate) struct Expander<'a> {
    pub escape: char,
    pub look_up: &'a dyn Fn(&str) -> Option<&'a str>,
    pub budget: &'a Budget,
}

type Input<'a> = Peekable<Chars<'a>>;

impl Expander<'_> {
    /// Removes the quotes, and replaces the variables.
    pub(crate) fn word(&self, word: &str) -> Checked<String> {
        self.unquoted(&mut word.chars().peekable(), 0)
    }

    /// Replaces the variables of a here-document, in which quotes are ordinary text.
    pub(crate) fn text(&self, text: &str) -> Checked<String> {
        let (mut input, mut output) = (text.chars().peekable(), String::new());
        while let Some(next) = input.next() {
            match next {
                '$' => output += &self.variable(&mut input, 0)?,
                '\\' => output.push(input.next_if(|c| "$\\".contains(*c)).unwrap_or(next)),
                _ => output.push(next),
            }
        }
        Ok(output)
    }

    /// Reads to the end, or at a `depth` above zero to the closing brace.
    fn unquoted(&self, input: &mut Input, depth: usize) -> Checked<String> {
        let mut output = String::new();
        while let Some(next) = input.next() {
            match next {
                '}' if depth > 0 => return Ok(output),
                '$' => output += &self.variable(input, depth)?,
                '\'' | '"' => output += &self.quoted(input, next, depth)?,
                _ if next == self.escape => output.extend(input.next()),
                _ => output.push(next),
            }
        }
        if depth > 0 { Err("a `${` has no `}`".into()) } else { Ok(output) }
    }

    fn quoted(&self, input: &mut Input, quote: char, depth: usize) -> Checked<String> {
        let mut output = String::new();
        while let Some(next) = input.next() {
            match next {
                _ if next == quote => return Ok(output),
                '$' if quote == '"' => output += &self.variable(input, depth)?,
                _ if quote == '"' && next == self.escape => {
                    output.push(input.next_if(|c| ['"', '$', next].contains(c)).unwrap_or(next));
                }
                _ => output.push(next),
            }
        }
        Err(format!("a {quote} is not closed"))
    }

    /// Reads what follows a `$`.
    fn variable(&self, input: &mut Input, depth: usize) -> Checked<String> {
        let has_braces = input.next_if_eq(&'{').is_some();
        let name = name(input);
        let value = (self.look_up)(&name);
        self.budget.spend(value.map_or(0, str::len))?;
        if !has_braces && name.is_empty() {
            return Ok("$".into());
        }
        if !has_braces || (!name.is_empty() && input.next_if_eq(&'}').is_some()) {
            return Ok(value.unwrap_or_default().into());
        }
        let counts_empty_as_unset = input.next_if_eq(&':').is_some();
        let value = value.filter(|value| !(counts_empty_as_unset && value.is_empty()));
        let operator =
            input.next_if(|c| "-+?".contains(*c) && !name.is_empty() && depth < MAX_NESTING);
        let operator = operator.ok_or_else(|| {
            format!(
                "`${{{name}` must go on with `}}`, `:-`, `:+` or `:?`, at most {MAX_NESTING} deep"
            )
        })?;
        let word = self.unquoted(input, depth + 1)?;
        match (operator, value) {
            ('+', None) => Ok(String::new()),
            ('+', Some(_)) | ('-', None) => Ok(word),
            (_, Some(value)) => Ok(value.into()),
            (_, None) => Err(format!("{name} is not set. {word}").trim_end().into()),
        }
    }
}

fn name(input: &mut Input) -> String {
    if let Some(special) = input.next_if(|c| "@*#?-$!".contains(*c)) {
        return special.into();
    }
    let is_number = input.peek().is_some_and(char::is_ascii_digit);
    let belongs =
        |c: &char| if is_number { c.is_ascii_digit() } else { c.is_alphanumeric() || *c == '_' };
    std::iter::from_fn(|| input.next_if(belongs)).collect()
}

/// Splits at the spaces that are neither quoted nor escaped. The words keep their quotes.
pub(crate) fn split(text: &str, escape: char) -> Vec<&str> {
    let (mut quote, mut is_escaped) = (None, false);
    let is_separator = |next: char| {
        match quote {
            _ if is_escaped => is_escaped = false,
            None | Some('"') if next == escape => is_escaped = true,
            Some(open) if next == open => quote = None,
            None if "'\"".contains(next) => quote = Some(next),
            None => return next.is_whitespace(),
            Some(_) => {}
        }
        false
    };
    text.split(is_separator).filter(|word| !word.is_empty()).collect()
}
