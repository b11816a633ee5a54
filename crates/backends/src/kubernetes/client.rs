//! The connection to the API server, and what its failures mean.

use std::{error::Error, time::Duration};

use hyper_util::{
    client::{
        legacy::{
            self,
            connect::{HttpConnector, proxy::Tunnel},
        },
        proxy::matcher::Matcher,
    },
    rt::{TokioExecutor, TokioTimer},
};
use kube::{
    Client, Config,
    client::{Body, ConfigExt, retry::RetryPolicy},
    config::{KubeConfigOptions, Kubeconfig},
};
use tower::{BoxError, ServiceBuilder, ServiceExt, util::Either};

use super::config::KubernetesConfig;
use crate::{
    BackendError,
    error::Result,
    http::{causes, root_cause},
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Applies only to a response's headers, so watches and exec streams can last longer.
const REPLY_TIMEOUT: Duration = Duration::from_secs(30);
const KEEPALIVE: Duration = Duration::from_secs(10);

/// Builds a client whose default namespace is the backend's.
pub(super) async fn connect(config: &KubernetesConfig) -> Result<Client> {
    build(config).await.map_err(|error| {
        BackendError::permanent(format_args!("cannot use the Kubernetes configuration: {error}"))
    })
}

async fn build(config: &KubernetesConfig) -> Result<Client, BoxError> {
    let options = KubeConfigOptions { context: config.context.clone(), ..Default::default() };
    let cluster = match &config.kubeconfig {
        Some(path) => {
            let in_home = path.strip_prefix("~").ok().zip(std::env::home_dir());
            let path = in_home.map_or_else(|| path.clone(), |(rest, home)| home.join(rest));
            Config::from_custom_kubeconfig(Kubeconfig::read_from(path)?, &options).await?
        }
        None if config.context.is_some() => Config::from_kubeconfig(&options).await?,
        None => Config::infer().await?,
    };

    // kube's default client leaves Nagle's algorithm on, which delays small writes by 40 ms.
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
    tcp.set_keepalive(Some(KEEPALIVE));
    tcp.set_keepalive_interval(Some(KEEPALIVE));
    tcp.set_keepalive_retries(Some(3));
    let connector = match proxy_tunnel(&cluster, &tcp)? {
        Some(tunnel) => Either::Left(tunnel.map_err(BoxError::from)),
        None => Either::Right(tcp.map_err(BoxError::from)),
    };
    let http = legacy::Client::builder(TokioExecutor::new())
        .pool_timer(TokioTimer::new())
        .build::<_, Body>(cluster.rustls_https_connector_with_connector(connector)?);
    let on_overload = RetryPolicy::new(Duration::from_millis(50), Duration::from_secs(2), 6, true)?;
    let service = ServiceBuilder::new()
        .layer(cluster.base_uri_layer())
        .timeout(REPLY_TIMEOUT)
        .retry(on_overload)
        .option_layer(cluster.auth_layer()?)
        .layer(cluster.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(http);
    Ok(Client::new(service, config.namespace.clone().unwrap_or(cluster.default_namespace)))
}

/// A connector through the kubeconfig's `proxy-url` or `HTTPS_PROXY`. kube has already applied
/// `NO_PROXY`.
fn proxy_tunnel(
    cluster: &Config,
    tcp: &HttpConnector,
) -> Result<Option<Tunnel<HttpConnector>>, BoxError> {
    let Some(url) = &cluster.proxy_url else { return Ok(None) };
    let proxy =
        Matcher::builder().all(url.to_string()).build_lossy().intercept(&cluster.cluster_url);
    let proxy = proxy
        .filter(|proxy| proxy.uri().scheme_str() == Some("http"))
        .ok_or("only http:// proxies are supported; add the API server to NO_PROXY")?;
    let tunnel = Tunnel::new(proxy.uri().clone(), tcp.clone());
    Ok(Some(match proxy.basic_auth() {
        Some(login) => tunnel.with_auth(login.clone()),
        None => tunnel,
    }))
}

/// Whether a request failed because of a resource quota. Only the text shows this: the status is
/// 403, as for an RBAC denial, or 409 when several starts compete for the quota.
pub(super) fn is_quota_error(message: &str) -> bool {
    ["exceeded quota", "status unknown for quota", "fulfilled on resourcequotas"]
        .iter()
        .any(|words| message.contains(words))
}

/// Classifies the error of a request that changes something.
pub(super) fn classify_error(error: kube::Error) -> BackendError {
    let message = describe(&error);
    match &error {
        kube::Error::Api(status) => match status.code {
            403 | 409 if is_quota_error(&status.message) => BackendError::no_capacity(message),
            409 | 429 | 503 => BackendError::retryable(message),
            400..500 => BackendError::permanent(message),
            _ => BackendError::undetermined(message),
        },
        _ if causes(&error).any(never_connected) => BackendError::retryable(message),
        _ => BackendError::undetermined(message),
    }
}

/// Returns `None` only for the API server's own "not found". Any other error leaves the answer
/// undetermined, including a 404 from a load balancer and a 403 from a server that has just
/// started.
pub(super) fn if_found<T>(read: kube::Result<T>) -> Result<Option<T>> {
    match read {
        Ok(object) => Ok(Some(object)),
        Err(error) if has_reason(&error, "NotFound") => Ok(None),
        Err(error) => Err(BackendError::undetermined(describe(&error))),
    }
}

/// Treats an API error with the given `reason` as success, and classifies any other error.
pub(super) fn ignore_reason<T>(reason: &str, outcome: kube::Result<T>) -> Result<()> {
    match outcome {
        Err(error) if !has_reason(&error, reason) => Err(classify_error(error)),
        _ => Ok(()),
    }
}

pub(super) fn has_reason(error: &kube::Error, reason: &str) -> bool {
    matches!(error, kube::Error::Api(status) if status.reason == reason)
}

pub(super) fn describe(error: &kube::Error) -> String {
    match error {
        kube::Error::Api(status) => format!("Kubernetes refused: {}", status.message.trim()),
        _ => format!("the Kubernetes API server did not answer: {}", root_cause(error)),
    }
}

fn never_connected(cause: &(dyn Error + 'static)) -> bool {
    cause.downcast_ref().is_some_and(legacy::Error::is_connect)
}

#[cfg(test)]
mod tests {
    use kube::core::Status;

    use super::*;
    use crate::ErrorKind;

    fn answer(code: u16, reason: &str, message: &str) -> kube::Error {
        kube::Error::Api(Status::failure(message, reason).with_code(code).boxed())
    }

    #[test]
    fn refusals_are_sorted_by_what_to_do_next() {
        for (code, message, kind) in [
            (403, "pods \"a\" is forbidden: exceeded quota: small", ErrorKind::NoCapacity),
            (403, "User \"a\" cannot create resource \"pods\"", ErrorKind::Permanent),
            (422, "Pod \"a\" is invalid", ErrorKind::Permanent),
            (429, "too many requests", ErrorKind::Retryable),
            (500, "etcdserver: request timed out", ErrorKind::Undetermined),
        ] {
            assert_eq!(classify_error(answer(code, "", message)).kind, kind, "{message}");
        }
    }

    #[test]
    fn only_the_api_servers_own_not_found_means_absent() {
        assert_eq!(if_found::<()>(Err(answer(404, "NotFound", ""))).unwrap(), None);
        for error in [answer(404, "", "<html>"), answer(403, "Forbidden", "")] {
            assert_eq!(if_found::<()>(Err(error)).unwrap_err().kind, ErrorKind::Undetermined);
        }
    }
}
