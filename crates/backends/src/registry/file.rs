//! Downloads a file for a Dockerfile's `ADD`, within the same limits on addresses as a pull.

use std::{io, time::Duration};

use futures::{StreamExt, TryStreamExt};
use reqwest::{Method, Url};
use sandgate_link::Payload;

use super::{
    RegistryError,
    routing::{Route, is_listed},
};
use crate::{BackendError, http};

const READ_TIMEOUT: Duration = Duration::from_secs(60);

/// Only the hosts in `private_hosts` may have an address that is not on the internet.
pub async fn download_file(url: &str, private_hosts: &[String]) -> Result<Payload, BackendError> {
    let url: Url = url.parse().map_err(BackendError::permanent)?;
    let base = url.origin().ascii_serialization().parse().map_err(BackendError::permanent)?;
    let host = url.authority().rsplit('@').next().unwrap_or_default();
    let get = async {
        let route = Route::new(base, !is_listed(private_hosts, host), READ_TIMEOUT).await?;
        route.send(route.request(Method::GET, url.clone()).build()?).await
    };
    let response = get.await.map_err(|error| match error {
        RegistryError::PrivateAddress(_) => BackendError::permanent(
            "it leads to an address that is not on the internet, and `builds.private_hosts` does not list its host",
        ),
        RegistryError::Unreachable(cause) => BackendError::permanent(cause),
        RegistryError::Interrupted(cause) => BackendError::retryable(cause),
        other => BackendError::permanent(other),
    })?;
    if !response.status().is_success() {
        return Err(BackendError::permanent(format_args!(
            "the server answered {}",
            response.status()
        )));
    }
    Ok(response.bytes_stream().map_err(|error| io::Error::other(http::root_cause(&error))).boxed())
}
