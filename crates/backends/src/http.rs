//! Helpers shared by the backends' HTTP clients.

use std::{error::Error, iter, time::Duration};

use reqwest::{ClientBuilder, Response};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) fn client() -> ClientBuilder {
    let user_agent = concat!("sandgate/", env!("CARGO_PKG_VERSION"));
    ClientBuilder::new().connect_timeout(CONNECT_TIMEOUT).user_agent(user_agent)
}

/// Reads the response's body. Returns `None` as soon as the body exceeds `limit` bytes.
pub(crate) async fn read_limited_body(
    limit: usize,
    mut response: Response,
) -> reqwest::Result<Option<Vec<u8>>> {
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await? {
        if body.len() + chunk.len() > limit {
            return Ok(None);
        }
        body.extend_from_slice(&chunk);
    }
    Ok(Some(body))
}

/// Iterates over the error and its chain of sources.
pub(crate) fn causes<'a>(
    error: &'a (dyn Error + 'static),
) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    iter::successors(Some(error), |&cause| cause.source())
}

/// Returns the innermost error's message. The outer errors only say that a request failed, and may
/// quote its URL.
pub(crate) fn root_cause(error: &(dyn Error + 'static)) -> String {
    causes(error).last().unwrap_or(error).to_string()
}
