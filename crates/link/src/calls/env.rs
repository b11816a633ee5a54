//! Environment variables.

use crate::Refusal;

pub type Env = std::collections::BTreeMap<String, String>;

/// Linux refuses to start a program that has a longer variable.
const MAX_VARIABLE_BYTES: usize = (128 << 10) - 2;
/// Linux gives a program 2 MiB for its variables and arguments together. This leaves room for the image's
/// variables and for a command.
const MAX_TOTAL_BYTES: usize = 1792 << 10;
/// The bytes that each variable takes for two separators and a pointer.
const OVERHEAD: usize = 10;

/// Refuses variables with which no program could start.
pub fn check_env(env: &Env) -> Result<(), Refusal> {
    let mut total = 0;
    for (name, value) in env {
        total += name.len() + value.len() + OVERHEAD;
        let fault = if name.is_empty() || name.contains(['=', '\0']) {
            format!("{name:?} cannot name a variable")
        } else if value.contains('\0') {
            format!("{name:.200} holds a NUL character")
        } else if name.len() + value.len() > MAX_VARIABLE_BYTES {
            format!("{name:.200} is longer than 128 KiB")
        } else if total > MAX_TOTAL_BYTES {
            "the variables take more than 1.75 MiB together".into()
        } else {
            continue;
        };
        return Err(Refusal::invalid(format!("env: {fault}")));
    }
    Ok(())
}
