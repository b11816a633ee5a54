//! A report's rows, as JSON or CSV.

use axum::{
    http::header,
    response::{IntoResponse, Response},
};
use sandgate_control::Dimension;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use crate::extract::Json;

#[derive(Clone, Copy, Default, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub(super) enum Format {
    #[default]
    Json,
    Csv,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Rows<Row> {
    rows: Vec<Row>,
}

pub(super) trait Columns: Serialize {
    /// The fields that follow the groups, in order.
    const NAMES: &[&str];
}

impl Format {
    pub(super) fn render<Row: Columns>(self, group_by: &[Dimension], rows: Vec<Row>) -> Response {
        let Self::Csv = self else { return Json(Rows { rows }).into_response() };
        let groups = group_by.iter().map(ToString::to_string);
        let names = Vec::from_iter(groups.chain(Row::NAMES.iter().map(ToString::to_string)));
        let mut csv = csv::Writer::from_writer(Vec::new());
        // Writing to memory cannot fail.
        csv.write_record(&names).ok();
        for row in rows {
            let row = serde_json::to_value(row).unwrap_or_default();
            csv.write_record(names.iter().map(|name| cell(&row[name]))).ok();
        }
        ([(header::CONTENT_TYPE, "text/csv; charset=utf-8")], csv.into_inner().unwrap_or_default())
            .into_response()
    }
}

fn cell(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        // A spreadsheet would run these as formulas.
        Value::String(text) if text.trim_start().starts_with(['=', '+', '-', '@']) => {
            format!("'{text}")
        }
        Value::String(text) => text.clone(),
        number => number.to_string(),
    }
}
