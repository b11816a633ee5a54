//! Restricts the addresses that requests for an image may go to.
//!
//! A registry that the operator has chosen may have any address, and may redirect the gateway
//! anywhere. Any other registry is restricted to public internet addresses, as a sandbox is. Every
//! connection is checked, so a redirect, a token server's URL or a changed DNS record cannot lead
//! to a private address.

use std::{
    error::Error,
    net::{IpAddr, Ipv4Addr, UdpSocket},
    sync::LazyLock,
    time::Duration,
};

use hyper_util::client::proxy::matcher::Matcher;
use oci_spec::distribution::Reference;
use reqwest::{
    Client, ClientBuilder, Method, Request, RequestBuilder, Response, Url,
    dns::{Addrs, Name, Resolve, Resolving},
    redirect::Policy,
};
use sandgate_model::{HttpUrl, StorageRegistry, glob};
use tokio::{net::lookup_host, task::spawn_blocking};

use super::error::{PrivateAddress, RegistryError, Result};
use crate::http;

/// The hosts in `HTTPS_PROXY` and `HTTP_PROXY`. They are allowed because they lead to the internet,
/// although their own addresses are often private.
static PROXIES: LazyLock<Vec<String>> = LazyLock::new(|| {
    let proxy_for = |url: &str| {
        let proxy = Matcher::from_env().intercept(&url.parse().ok()?)?;
        proxy.uri().host().map(str::to_lowercase)
    };
    ["https://any.invalid", "http://any.invalid"].into_iter().filter_map(proxy_for).collect()
});

/// The registries that the operator lists. Each entry is `host` or `host:port`, where `*` matches
/// any text.
#[derive(Default)]
pub(crate) struct Registries {
    pub plain_http: Vec<String>,
    pub private: Vec<String>,
}

pub(super) struct Route {
    pub base: HttpUrl,
    client: Client,
    internet_only: bool,
}

impl Registries {
    pub(crate) fn with_storage(mut self, storage: &StorageRegistry) -> Self {
        let list = if storage.plain_http { &mut self.plain_http } else { &mut self.private };
        list.push(storage.host().into());
        self
    }

    pub(super) async fn route(
        &self,
        name: &Reference,
        vouched: bool,
        read_timeout: Duration,
    ) -> Result<Route> {
        let registry = name.registry();
        let internet_only = !(vouched
            || is_listed(&self.private, registry)
            || is_listed(&self.plain_http, registry));
        let scheme = if self.uses_plain_http(registry) { "http" } else { "https" };
        let base = format!("{scheme}://{}", name.resolve_registry()).parse();
        let base =
            base.map_err(|_| RegistryError::Unreachable("its address is not valid".into()))?;
        Route::new(base, internet_only, read_timeout).await
    }

    fn uses_plain_http(&self, registry: &str) -> bool {
        let host = registry.split_once(':').map_or(registry, |(host, _port)| host);
        host == "localhost"
            || host.parse().is_ok_and(|address: Ipv4Addr| address.is_loopback())
            || is_listed(&self.plain_http, registry)
    }
}

impl Route {
    pub(super) async fn new(
        base: HttpUrl,
        internet_only: bool,
        read_timeout: Duration,
    ) -> Result<Self> {
        let client = http::client().read_timeout(read_timeout);
        let client = if internet_only { restrict_to_internet(client) } else { client };
        // Building the client blocks while it reads the system's certificates.
        let client = spawn_blocking(|| client.build()).await??;
        Ok(Self { base, client, internet_only })
    }

    pub(super) fn request(&self, method: Method, url: Url) -> RequestBuilder {
        self.client.request(method, url)
    }

    pub(super) async fn send(&self, request: Request) -> Result<Response> {
        if self.internet_only && has_private_host(request.url()) {
            return Err(PrivateAddress.into());
        }
        Ok(self.client.execute(request).await?)
    }
}

pub(super) fn is_listed(entries: &[String], registry: &str) -> bool {
    entries.iter().any(|entry| {
        let entry = entry.split_once("://").map_or(entry.as_str(), |(_scheme, rest)| rest);
        glob(&entry.trim().trim_end_matches('/').to_lowercase(), &registry.to_lowercase())
    })
}

fn restrict_to_internet(client: ClientBuilder) -> ClientBuilder {
    client.dns_resolver(PublicResolver).redirect(Policy::custom(|redirect| {
        if has_private_host(redirect.url()) {
            redirect.error(PrivateAddress)
        } else {
            Policy::default().redirect(redirect)
        }
    }))
}

/// Checks the hosts that [`PublicResolver`] cannot reject: IP addresses, which are never resolved,
/// and `localhost` and the proxies.
fn has_private_host(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default();
    match host.trim_matches(['[', ']']).parse() {
        Ok(address) => !is_on_the_internet(address),
        Err(_) => host == "localhost" || PROXIES.iter().any(|proxy| proxy == host),
    }
}

struct PublicResolver;

impl Resolve for PublicResolver {
    fn resolve(&self, name: Name) -> Resolving {
        Box::pin(async move {
            let is_proxy = PROXIES.iter().any(|proxy| proxy.eq_ignore_ascii_case(name.as_str()));
            let all = lookup_host((name.as_str(), 0)).await?;
            let usable = Vec::from_iter(all.filter(|it| is_proxy || is_on_the_internet(it.ip())));
            if usable.is_empty() {
                return Err(Box::<dyn Error + Send + Sync>::from(PrivateAddress));
            }
            Ok(Box::new(usable.into_iter()) as Addrs)
        })
    }
}

fn is_on_the_internet(address: IpAddr) -> bool {
    is_public(address) && !is_this_machine(address.to_canonical())
}

fn is_public(address: IpAddr) -> bool {
    match address.to_canonical() {
        IpAddr::V4(address) => sandgate_jail::is_public(address),
        IpAddr::V6(address) => match address.segments() {
            // A NAT64 address ends in the IPv4 address that it stands for.
            [0x64, 0xff9b, 0, 0, 0, 0, ..] => {
                sandgate_jail::is_public(Ipv4Addr::from_bits(address.to_bits() as u32))
            }
            // Teredo and 6to4 addresses can tunnel to any IPv4 address.
            [0x2001, 0, ..] | [0x2002, ..] => false,
            [first, ..] => (0x2000..0x4000).contains(&first),
        },
    }
}

/// Whether `address` belongs to this machine. The kernel picks the destination as the source
/// address only in that case. No packet is sent.
fn is_this_machine(address: IpAddr) -> bool {
    let source = || {
        let socket = UdpSocket::bind(if address.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" })?;
        socket.connect((address, 443))?;
        socket.local_addr()
    };
    source().is_ok_and(|source| source.ip() == address)
}

#[cfg(test)]
mod tests {
    use tokio::{
        io::{AsyncReadExt, AsyncWriteExt},
        net::TcpListener,
    };

    use super::*;

    #[test]
    fn only_loopback_and_listed_registries_go_unencrypted() {
        let plain_http = vec!["http://Mirror.example:5000/".into()];
        let registries = Registries { plain_http, private: vec!["10.0.0.1:5000".into()] };
        for plain in ["localhost", "localhost:5000", "127.0.0.1:5000", "mirror.example:5000"] {
            assert!(registries.uses_plain_http(plain), "{plain}");
        }
        for secure in ["mirror.example", "localhost.example", "127.0.0.1.example", "10.0.0.1:5000"]
        {
            assert!(!registries.uses_plain_http(secure), "{secure}");
        }
    }

    #[test]
    fn no_spelling_makes_a_private_address_public() {
        for inside in ["10.0.0.1", "0.0.0.0", "::", "::1", "::ffff:10.0.0.1", "fd00::1", "fe80::1"]
        {
            assert!(!is_public(inside.parse().unwrap()), "{inside}");
        }
        for tunnelled in ["64:ff9b::10.0.0.1", "2002:a00:1::"] {
            assert!(!is_public(tunnelled.parse().unwrap()), "{tunnelled}");
        }
        for outside in ["203.0.113.9", "2001:db8::1", "64:ff9b::203.0.113.9"] {
            assert!(is_public(outside.parse().unwrap()), "{outside}");
        }
        assert!(is_this_machine(Ipv4Addr::LOCALHOST.into()));
    }

    #[tokio::test]
    async fn neither_a_redirect_nor_a_name_leads_inside() {
        let inside = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let port = inside.local_addr().unwrap().port();
        // Only `Route::send` checks the first URL's address, so this listener can stand in for a
        // server on the internet.
        let outside = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let redirecting = format!("http://{}", outside.local_addr().unwrap());
        tokio::spawn(async move {
            let (mut stream, _) = outside.accept().await.unwrap();
            stream.read_buf(&mut Vec::with_capacity(4096)).await.unwrap();
            let answer = format!("HTTP/1.1 307 \r\nLocation: http://127.0.0.1:{port}\r\n\r\n");
            stream.write_all(answer.as_bytes()).await.unwrap();
        });

        #[expect(deprecated, reason = "kube and sqlx are built on ring")]
        rustls::crypto::ring::default_provider().install_default().ok();
        let client = restrict_to_internet(http::client().no_proxy().tls_certs_only([]));
        let client = client.timeout(Duration::from_secs(60)).build().unwrap();
        for url in [redirecting, format!("http://localhost:{port}")] {
            let error = RegistryError::from(client.get(&url).send().await.unwrap_err());
            assert!(matches!(error, RegistryError::PrivateAddress(_)), "{url}: {error}");
        }
        inside.set_nonblocking(true).unwrap();
        assert!(inside.accept().is_err());
    }
}
