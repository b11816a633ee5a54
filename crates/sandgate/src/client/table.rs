//! Rows of JSON, for people or for programs.

use std::io::{self, ErrorKind, Write};

use anyhow::Result;
use comfy_table::{CellAlignment, Table, presets};
use serde_json::Value;

/// Prints the named fields of each row, or with `json` the whole rows.
pub(crate) fn print(rows: &Value, columns: &[&str], json: bool) -> Result<()> {
    let text = if json {
        format!("{rows:#}")
    } else {
        table(rows.as_array().map_or(&[], |rows| rows), columns)
    };
    write_out(text + "\n")
}

/// Writes to stdout. A closed pipe, as with `| head`, is not an error.
pub(crate) fn write_out(bytes: impl AsRef<[u8]>) -> Result<()> {
    match io::stdout().write_all(bytes.as_ref()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        written => Ok(written?),
    }
}

fn table(rows: &[Value], columns: &[&str]) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(columns.iter().map(|name| name.to_uppercase()));
    table.add_rows(rows.iter().map(|row| columns.iter().map(|name| cell(name, &row[name]))));
    for (column, name) in table.column_iter_mut().zip(columns) {
        column.set_padding((0, 2));
        if rows.iter().any(|row| row[name].is_number()) {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    table.trim_fmt()
}

/// Formats a value according to the suffix of its field's name, such as `_usd` or `_at`.
fn cell(name: &str, value: &Value) -> String {
    match (value, name.rsplit('_').next()) {
        (Value::Null, _) => "-".to_owned(),
        (Value::String(time), Some("at")) => format!("{:.19}Z", time),
        (Value::String(text), _) => printable(text),
        (Value::Number(number), unit) if number.is_f64() => {
            let number = number.as_f64().unwrap_or_default();
            match unit {
                Some("usd") => format!("{number:.6}"),
                Some("share") => format!("{:.0}%", number * 100.0),
                _ => format!("{number:.2}"),
            }
        }
        (other, _) => other.to_string(),
    }
}

/// Replaces control characters, so that untrusted text cannot send escape sequences to the terminal.
pub(super) fn printable(text: &str) -> String {
    text.replace(char::is_control, "\u{fffd}")
}
