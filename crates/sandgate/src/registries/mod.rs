//! Reads the operator's registry logins from `[registries]` and from Docker's `config.json`.

mod docker_config;

use std::{
    collections::{BTreeMap, BTreeSet},
    env,
    path::Path,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use sandgate_model::{
    CredentialSource, Credentials, DOCKER_HUB, OperatorLogin, SandboxId, canonical_registry,
};
use serde::{Deserialize, de::IgnoredAny};

/// Registries whose token server is known to be on another host.
const TOKEN_HOSTS: [(&str, &str); 2] =
    [(DOCKER_HUB, "auth.docker.io"), ("registry.gitlab.com", "gitlab.com")];

/// A `[registries."HOST"]` table.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct RegistryConfig {
    username: Option<String>,
    password_env: Option<String>,
    /// Always refused, but not by the parser, whose error would quote the password's line.
    password: Option<IgnoredAny>,
    keys: Option<Vec<String>>,
    token_hosts: Vec<String>,
}

pub(crate) fn load_logins(
    tables: &BTreeMap<String, RegistryConfig>,
    docker_config: Option<&Path>,
    docker_config_keys: Option<&[String]>,
) -> Result<Vec<OperatorLogin>> {
    ensure!(
        docker_config.is_some() || docker_config_keys.is_none(),
        "`docker_config_keys` needs `docker_config`"
    );
    let docker_keys = docker_config_keys.unwrap_or_default();
    check_keys(docker_keys).context("`docker_config_keys`")?;
    let mut from_docker = BTreeMap::new();
    if let Some(path) = docker_config {
        from_docker = docker_config::read(path)
            .with_context(|| format!("cannot use `docker_config` {}", path.display()))?;
    }

    let (mut logins, mut seen) = (Vec::new(), BTreeSet::new());
    for (name, table) in tables {
        let mut load = || {
            let registry = parse_registry(name).context("expected `host` or `host:port`")?;
            ensure!(seen.insert(registry.clone()), "another table names the same registry");
            let docker = from_docker.remove(&registry);
            table.login(registry, docker, docker_keys)
        };
        logins.push(load().with_context(|| format!("[registries.{name:?}]"))?);
    }
    for (registry, entry) in from_docker {
        // People's files often name helpers that they have since removed.
        match RegistryConfig::default().login(registry, Some(entry), docker_keys) {
            Ok(login) => logins.push(login),
            Err(error) => eprintln!("warning: a login in `docker_config` is not used: {error:#}"),
        }
    }
    Ok(logins)
}

impl RegistryConfig {
    fn login(
        &self,
        registry: String,
        docker: Option<docker_config::Entry>,
        docker_keys: &[String],
    ) -> Result<OperatorLogin> {
        ensure!(
            self.password.is_none(),
            "put the password in an environment variable, and name that in `password_env`"
        );
        let (source, default_keys) = match (&self.username, &self.password_env, docker) {
            (Some(username), Some(variable), _) => (from_env(username, variable)?, &[][..]),
            (None, None, Some(entry)) => (entry.into_source()?, docker_keys),
            (None, None, None) => {
                bail!("needs `username` and `password_env`, or a login in `docker_config`")
            }
            _ => bail!("needs both `username` and `password_env`"),
        };
        let keys = self.keys.as_deref().unwrap_or(default_keys);
        check_keys(keys).context("`keys`")?;

        let known = TOKEN_HOSTS.iter().filter(|(of, _)| *of == registry);
        let mut token_hosts = Vec::from_iter(known.map(|(_, host)| host.to_string()));
        for host in &self.token_hosts {
            ensure!(is_host(host), "`token_hosts`: expected `host` or `host:port`");
            token_hosts.push(host.to_ascii_lowercase());
        }
        Ok(OperatorLogin { registry, source, keys: keys.to_vec(), token_hosts })
    }
}

fn from_env(username: &str, variable: &str) -> Result<CredentialSource> {
    let username = username.trim().to_owned();
    ensure!(!username.is_empty() && !username.contains(':'), "`username` is empty or has a colon");
    let password = env::var(variable).unwrap_or_default();
    // A value that was read from a file often ends in a line break.
    let password = password.trim_end_matches(['\r', '\n']).to_owned();
    if password.is_empty() {
        // Anything but a usual variable name may be the password itself, put here by mistake.
        let is_name = variable.chars().all(|c| matches!(c, 'A'..='Z' | '0'..='9' | '_'));
        let name = if is_name { variable } else { "that it names" };
        bail!("`password_env`: the variable {name} is not set, or is empty");
    }
    Ok(CredentialSource::Fixed(Credentials { username, password }))
}

fn check_keys(patterns: &[String]) -> Result<()> {
    patterns.iter().try_for_each(|pattern| {
        let example = pattern.replace('*', "a").parse::<SandboxId>();
        example.map(drop).map_err(|cause| anyhow!("`{pattern}` matches no key's name: {cause}"))
    })
}

/// Accepts a host, or a URL as `docker login` writes it. Returns `None` for a path within a
/// registry, because a login for that path must not serve the whole registry.
fn parse_registry(text: &str) -> Option<String> {
    let text = text.trim();
    let text = text.strip_prefix("https://").or(text.strip_prefix("http://")).unwrap_or(text);
    let (host, path) = text.split_once('/').unwrap_or((text, ""));
    let is_root = matches!(path.trim_end_matches('/'), "" | "v1" | "v2");
    // An image's name has a registry only if its first part looks like this.
    let is_registry = host.contains(['.', ':']) || host == "localhost";
    (is_root && is_registry && is_host(host)).then(|| canonical_registry(host))
}

fn is_host(text: &str) -> bool {
    let (name, port) = text.split_once(':').unwrap_or((text, "443"));
    !name.is_empty()
        && name.chars().all(|c| c.is_ascii_alphanumeric() || matches!(c, '.' | '-'))
        && port.parse::<u16>().is_ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn load(tables: &str, docker_config: &str) -> Result<Vec<OperatorLogin>, String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, docker_config).unwrap();
        load_logins(&toml::from_str(tables).unwrap(), Some(file.path()), Some(&["all-*".into()]))
            .map_err(|error| format!("{error:#}"))
    }

    #[test]
    fn dockers_file_is_read_and_a_table_takes_precedence() {
        let file = "\u{feff}{\"auths\": {\r\n
            \"https://index.docker.io/v1/\": {\"auth\": \"aHViOmE6Yg==\"},\r\n
            \"https://index.docker.io/v1/access-token\": {\"auth\": \"eDp5\"},
            \"acr.test\": {\"identitytoken\": \"refresh\"},
            \"empty.test\": {}, \"scoped.test/team\": {\"auth\": \"eDp5\"},
            \"Plain.test:5000\": {\"username\": \"u\", \"password\": \"p\"}},
            \"credHelpers\": {\"own.test\": \"not-installed\"}, \"psFormat\": \"\"}";
        let tables = "'registry-1.docker.io'.keys = ['one']
            'own.test' = { username = 'ci', password_env = 'CARGO_PKG_NAME' }";
        let logins = load(tables, file).unwrap();
        let summary = logins.iter().map(|login| {
            let CredentialSource::Fixed(it) = &login.source else { panic!("{login:?}") };
            format!("{} {:.8} {} {:?}", login.registry, it.username, it.password, login.keys)
        });
        let expected = [
            "own.test ci sandgate []",
            "docker.io hub a:b [\"one\"]",
            "acr.test 00000000 refresh [\"all-*\"]",
            "plain.test:5000 u p [\"all-*\"]",
        ];
        assert_eq!(Vec::from_iter(summary), expected);
        assert_eq!(logins[1].token_hosts, ["auth.docker.io"]);
    }

    #[test]
    fn leftovers_in_dockers_file_do_no_harm() {
        assert!(load("", "\r\n").unwrap().is_empty());
        let file = r#"{"credHelpers": {"gone.test": "absent"}, "auths": {
            "a.test": {"username": "new", "password": "p", "identitytoken": null},
            "https://a.test": {"username": "old", "password": "p"}}}"#;
        let ids = Vec::from_iter(load("", file).unwrap().iter().map(OperatorLogin::id));
        assert_eq!(ids, ["a.test user new"]);
    }

    #[test]
    fn an_error_names_the_setting_and_no_secret() {
        let hub = r#"{"auths": {"docker.io": {"auth": "eDp5"}}}"#;
        for (tables, file, expected) in [
            ("'a.test'.username = 'u'", "{}", "[registries.\"a.test\"]: needs both"),
            ("'a.test'.keys = ['*']", "{}", "or a login in `docker_config`"),
            ("'a.test'.password = 'hunter2'", "{}", "`password_env`"),
            ("'a.test' = { username = 'u', password_env = 'NOT_SET' }", "{}", "NOT_SET is not set"),
            ("'a.test' = { username = 'u', password_env = 'hunter2' }", "{}", "`password_env`"),
            ("'a.test/team' = {}", "{}", "expected `host`"),
            ("'*.test' = {}", "{}", "expected `host`"),
            ("'docker.io' = {}\n'index.docker.io' = {}", hub, "the same registry"),
            ("'docker.io'.keys = ['a, b']", hub, "`keys`"),
            ("'docker.io'.token_hosts = ['https://a.test']", hub, "`token_hosts`"),
            ("", r#"{"auths": "hunter2"}"#, "`docker_config`"),
            ("", r#"{"auths": {"a.test": {"auth": "hunter2"}}}"#, "`a.test`"),
            (
                "'a.test' = {}",
                r#"{"credHelpers": {"a.test": "absent"}}"#,
                "docker-credential-absent",
            ),
        ] {
            let error = load(tables, file).unwrap_err();
            assert!(error.contains(expected) && !error.contains("hunter2"), "{error}");
        }
    }
}
