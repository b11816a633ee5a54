//! Filters the headers between a caller and a server in a sandbox. The server is untrusted, but
//! browsers see it under the gateway's origin.

use axum::http::{
    HeaderMap, HeaderName, HeaderValue,
    header::{
        CONNECTION, CONTENT_SECURITY_POLICY, COOKIE, Entry, HOST, LOCATION, SET_COOKIE,
        TRANSFER_ENCODING, UPGRADE,
    },
};
use sandgate_control::Handle;

use crate::auth::{KEY_HEADERS, key_in};

/// The names of the gateway's own cookies contain this.
const OWN_COOKIES: &str = "sandgate";
const HOP_BY_HOP: [&str; 7] = [
    "connection",
    "expect",
    "keep-alive",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "upgrade",
];
/// Response headers that would affect the gateway's whole origin.
const ORIGIN_WIDE: [&str; 7] = [
    "alt-svc",
    "clear-site-data",
    "nel",
    "report-to",
    "service-worker-allowed",
    "set-login",
    "strict-transport-security",
];

pub(super) fn filter_request(headers: &mut HeaderMap, sandbox: &Handle, port: u16, prefix: &str) {
    strip_hop_by_hop(headers, true);
    // Remove only gateway keys, because the server may use these headers for its own credentials.
    for name in KEY_HEADERS {
        rewrite(headers, HeaderName::from_static(name), |value| {
            (!sandbox.is_gateway_key(&key_in(value))).then(|| value.to_owned())
        });
    }
    rewrite(headers, COOKIE, |cookies| {
        let theirs = cookies.split(';').map(str::trim).filter(|cookie| !is_own_cookie(cookie));
        Some(theirs.collect::<Vec<_>>().join("; ")).filter(|cookies| !cookies.is_empty())
    });
    // Development servers reject any host name but `localhost`.
    if let Some(host) = set(headers, HOST, format!("localhost:{port}")) {
        headers.insert("x-forwarded-host", host);
    }
    if !prefix.is_empty() {
        set(headers, HeaderName::from_static("x-forwarded-prefix"), prefix.to_owned());
    }
}

pub(super) fn filter_response(headers: &mut HeaderMap, upgraded: bool, port: u16, prefix: &str) {
    strip_hop_by_hop(headers, upgraded);
    for name in ORIGIN_WIDE.into_iter().chain([TRANSFER_ENCODING.as_str()]) {
        headers.remove(name);
    }
    rewrite(headers, SET_COOKIE, |cookie| (!is_own_cookie(cookie)).then(|| cookie.to_owned()));
    rewrite(headers, LOCATION, |location| Some(rewrite_location(location, port, prefix)));
    headers.append(CONTENT_SECURITY_POLICY, HeaderValue::from_static("sandbox"));
}

fn strip_hop_by_hop(headers: &mut HeaderMap, keep_upgrade: bool) {
    let upgrade = headers.get(UPGRADE).filter(|_| keep_upgrade).cloned();
    let listed = headers.get_all(CONNECTION).iter().filter_map(|names| names.to_str().ok());
    let listed = listed.flat_map(|names| names.split(',')).map(|name| name.trim().to_owned());
    for name in listed.chain(HOP_BY_HOP.map(String::from)).collect::<Vec<_>>() {
        headers.remove(name);
    }
    if let Some(protocol) = upgrade {
        headers.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
        headers.insert(UPGRADE, protocol);
    }
}

/// Whether a cookie is, or could pose as, the gateway's. A browser sends a nameless cookie back as
/// its bare value, which could contain one of the gateway's cookie names.
fn is_own_cookie(cookie: &str) -> bool {
    let name = cookie.split(['=', ';']).next().unwrap_or_default().trim();
    name.is_empty() || name.contains(OWN_COOKIES)
}

/// Rewrites a redirect within the sandbox's server so that it still goes through the gateway.
fn rewrite_location(location: &str, port: u16, prefix: &str) -> String {
    let origins = ["localhost", "127.0.0.1"].map(|host| format!("http://{host}:{port}"));
    let path = origins.iter().find_map(|origin| location.strip_prefix(origin)).unwrap_or(location);
    match path {
        "" => format!("{prefix}/"),
        _ if path.starts_with('/') && !path.starts_with("//") => format!("{prefix}{path}"),
        _ => location.to_owned(),
    }
}

/// Replaces each value of a header with the result of `change`, or drops the value on `None`.
fn rewrite(headers: &mut HeaderMap, name: HeaderName, change: impl Fn(&str) -> Option<String>) {
    let Entry::Occupied(entry) = headers.entry(&name) else { return };
    let values: Vec<_> = entry.iter().cloned().collect();
    entry.remove();
    for value in values {
        let changed = change(&String::from_utf8_lossy(value.as_bytes()));
        if let Some(Ok(value)) = changed.map(HeaderValue::try_from) {
            headers.append(&name, value);
        }
    }
}

fn set(headers: &mut HeaderMap, name: HeaderName, value: String) -> Option<HeaderValue> {
    headers.insert(name, value.try_into().ok()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_redirects_within_the_server_get_the_prefix() {
        for (location, expected) in [
            ("/a?b", "/p/a?b"),
            ("http://localhost:80/a", "/p/a"),
            ("http://127.0.0.1:80", "/p/"),
            ("http://localhost:8080/a", "http://localhost:8080/a"),
            ("//example.com/a", "//example.com/a"),
            ("next", "next"),
        ] {
            assert_eq!(rewrite_location(location, 80, "/p"), expected);
        }
    }
}
