//! A sandbox's file as an HTTP response.

use axum::{
    body::Body,
    http::{HeaderMap, StatusCode, header},
    response::{IntoResponse, Response},
};
use sandgate_control::Handle;
use sandgate_link::calls::{Range, ReadFile, Reading};

use crate::{
    error::{ApiError, Result},
    extract::header_text,
};

/// Streams the file, or the part of the file that a `Range` header asks for.
pub(crate) async fn respond(
    sandbox: &Handle,
    path: String,
    headers: &HeaderMap,
) -> Result<Response> {
    let malformed =
        || ApiError::invalid("Range", "expected one range, such as `bytes=0-99` or `bytes=-100`");
    let range = header_text(headers, "range")
        .map(|text| parse_range(&text).ok_or_else(malformed))
        .transpose()?;
    let (Reading { file_size, start, length }, payload) =
        sandbox.read_file(ReadFile { path, range }).await?;
    let headers = [
        (header::CONTENT_TYPE, "application/octet-stream".to_owned()),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff".to_owned()),
        (header::CONTENT_LENGTH, length.to_string()),
    ];
    let whole = (headers, Body::from_stream(payload));
    match (range, length) {
        (None, _) => Ok(whole.into_response()),
        (Some(_), 0) => {
            let message = format!("the range is outside the file, which has {file_size} bytes");
            Err(ApiError::new(StatusCode::RANGE_NOT_SATISFIABLE, "range_outside_file", message))
        }
        (Some(_), _) => {
            let span = format!("bytes {start}-{}/{file_size}", start.saturating_add(length - 1));
            Ok((StatusCode::PARTIAL_CONTENT, [(header::CONTENT_RANGE, span)], whole)
                .into_response())
        }
    }
}

fn parse_range(text: &str) -> Option<Range> {
    Some(match text.strip_prefix("bytes=")?.split_once('-')? {
        ("", last) => Range::Last(last.parse().ok()?),
        (start, "") => Range::From { start: start.parse().ok()?, length: None },
        (start, end) => {
            let start = start.parse().ok()?;
            let length = end.parse::<u64>().ok()?.checked_sub(start)?.saturating_add(1);
            Range::From { start, length: Some(length) }
        }
    })
}
