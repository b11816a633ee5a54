//! Signing in to an image registry, for the backends that read one themselves.

use std::{net::Ipv4Addr, time::Duration};

use oci_client::{
    Client, Reference, RegistryOperation,
    client::{ClientConfig, ClientProtocol},
    errors::OciDistributionError,
    secrets::RegistryAuth,
};
use sandgate_model::Credentials;
use serde::Deserialize;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const SILENCE_TIMEOUT: Duration = Duration::from_secs(60);

/// What an image's configuration says about the processes that run in it.
#[derive(Clone, Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct Process {
    pub env: Option<Vec<String>>,
    pub working_dir: Option<String>,
    pub user: Option<String>,
}

/// Each use gets its own client, because a client remembers the first credentials that it sees.
/// `plain_http` lists the registries, beside loopback, that have no TLS.
pub(crate) async fn sign_in(
    name: &Reference,
    credentials: Option<&Credentials>,
    operation: RegistryOperation,
    plain_http: &[String],
) -> Result<(Client, RegistryAuth), OciDistributionError> {
    let plain = speaks_plain_http(name.registry(), plain_http);
    let pulling = matches!(operation, RegistryOperation::Pull);
    let settings = ClientConfig {
        protocol: if plain { ClientProtocol::Http } else { ClientProtocol::Https },
        use_monolithic_push: true,
        connect_timeout: Some(CONNECT_TIMEOUT),
        // A registry is silent for as long as an upload takes.
        read_timeout: Some(if pulling { SILENCE_TIMEOUT } else { 60 * SILENCE_TIMEOUT }),
        user_agent: concat!("sandgate/", env!("CARGO_PKG_VERSION")),
        ..ClientConfig::default()
    };
    let client = tokio::task::spawn_blocking(|| Client::try_from(settings));
    let client = client.await.map_err(std::io::Error::from)??;
    let auth = credentials.map_or(RegistryAuth::Anonymous, |login| {
        RegistryAuth::Basic(login.username.clone(), login.password.clone())
    });
    client.auth(name, &auth, operation).await?;
    Ok((client, auth))
}

fn speaks_plain_http(registry: &str, listed: &[String]) -> bool {
    let host = registry.split_once(':').map_or(registry, |(host, _port)| host);
    let is_this = |entry: &String| {
        let entry = entry.trim().trim_start_matches("http://").trim_end_matches('/');
        entry.eq_ignore_ascii_case(registry)
    };
    host == "localhost"
        || host.parse().is_ok_and(|address: Ipv4Addr| address.is_loopback())
        || listed.iter().any(is_this)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_loopback_and_listed_registries_go_unencrypted() {
        let listed = ["http://Mirror.example:5000/".to_owned()];
        for plain in ["localhost", "localhost:5000", "127.0.0.1:5000", "mirror.example:5000"] {
            assert!(speaks_plain_http(plain, &listed), "{plain}");
        }
        for secure in ["mirror.example", "localhost.example", "127.0.0.1.example", "10.0.0.1:5000"]
        {
            assert!(!speaks_plain_http(secure, &listed), "{secure}");
        }
    }
}
