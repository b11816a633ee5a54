//! Image aliases, which map the name that a caller gives to the image that is used, and the
//! choice of the operator's login for that image.

use std::{collections::BTreeMap, sync::Arc};

use serde::Deserialize;

use crate::{Image, OperatorLogin, RegistryLogin};

/// The `[images]` table. A key is an exact name, or a prefix followed by `*`.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(try_from = "BTreeMap<String, String>")]
pub struct ImageAliases {
    exact: BTreeMap<String, String>,
    prefixes: BTreeMap<String, String>,
    logins: Vec<Arc<OperatorLogin>>,
}

impl TryFrom<BTreeMap<String, String>> for ImageAliases {
    type Error = String;

    fn try_from(table: BTreeMap<String, String>) -> Result<Self, String> {
        let mut aliases = Self::default();
        for (from, to) in table {
            match (from.strip_suffix('*'), to.strip_suffix('*')) {
                (Some(from), Some(to)) => aliases.prefixes.insert(from.into(), to.into()),
                (None, None) => aliases.exact.insert(from, to),
                _ => return Err(format!("`{from}` and `{to}` must both end in `*`, or neither")),
            };
        }
        Ok(aliases)
    }
}

impl ImageAliases {
    pub fn set_logins(&mut self, logins: Vec<OperatorLogin>) {
        self.logins = logins.into_iter().map(Arc::new).collect();
    }

    pub fn logins(&self) -> &[Arc<OperatorLogin>] {
        &self.logins
    }

    /// Applies the aliases. If the image has no login, it then gets the operator's login for the
    /// resulting registry, provided that `key` may use it. `key` is `None` for an admin or the
    /// operator, who may use every login.
    pub fn resolve(&self, image: Image, key: Option<&str>) -> Image {
        let image = self.apply_aliases(image);
        if image.credentials.is_some() || image.is_host() {
            return image;
        }
        let login = self.logins.iter().find(|login| login.covers(&image.reference));
        match login.filter(|login| key.is_none_or(|key| login.allows(key))) {
            Some(login) => {
                let credentials = Some(RegistryLogin::Operator(login.clone()));
                Image { credentials, vouched: true, ..image }
            }
            None => image,
        }
    }

    fn apply_aliases(&self, image: Image) -> Image {
        let name = image.reference.trim();
        let in_full = in_full(name);
        let exact = self.exact.get(name).or_else(|| self.exact.get(&in_full));
        let exact = exact.map(|to| (to.clone(), true));
        let found = exact.or_else(|| self.rewrite(name)).or_else(|| self.rewrite(&in_full));
        let (reference, fixes_registry) = found.unwrap_or_else(|| (name.to_owned(), false));
        Image { reference, vouched: image.vouched || fixes_registry, ..image }
    }

    pub fn has_alias(&self, name: &str) -> bool {
        self.exact.contains_key(name)
    }

    /// Applies the longest matching prefix alias. Returns the new name, and whether the alias fixes
    /// the registry.
    fn rewrite(&self, name: &str) -> Option<(String, bool)> {
        // Search in reverse, because the longer of two matching prefixes sorts later.
        self.prefixes.iter().rev().find_map(|(from, to)| {
            Some((format!("{to}{}", name.strip_prefix(from)?), to.contains('/')))
        })
    }
}

/// Adds the default registry to a short name, so that an alias for `docker.io` also matches it.
pub fn in_full(name: &str) -> String {
    match name.split_once('/') {
        Some((host, _)) if host.contains(['.', ':']) || host == "localhost" => name.to_owned(),
        Some(_) => format!("docker.io/{name}"),
        None if name == "host" => name.to_owned(),
        None => format!("docker.io/library/{name}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{CredentialSource, Credentials, DOCKER_HUB};

    #[test]
    fn a_login_serves_only_its_registry_and_its_keys() {
        let table = BTreeMap::from([("docker.io/mirrored/*".into(), "mirror.test/*".into())]);
        let mut aliases = ImageAliases::try_from(table).unwrap();
        let credentials = Credentials { username: "u".into(), password: "p".into() };
        aliases.set_logins(vec![OperatorLogin {
            registry: DOCKER_HUB.into(),
            source: CredentialSource::Fixed(credentials),
            keys: vec!["team-*".into()],
            token_hosts: Vec::new(),
        }]);
        let gets_login = |name: &str, key| {
            let image = Image { reference: name.into(), ..Image::default() };
            aliases.resolve(image, key).operator_login().is_some()
        };
        for name in [" python:3.11", "a/b", "index.docker.io/a/b", "Registry-1.docker.io/a/b"] {
            assert!(gets_login(name, None) && gets_login(name, Some("team-a")), "{name}");
            assert!(!gets_login(name, Some("other")), "{name}");
        }
        for name in ["host:latest", "mirrored/a", "docker.io.test/a", "docker.io:81/a", "Host/a"] {
            assert!(!gets_login(name, None), "{name}");
        }
    }

    #[test]
    fn an_exact_alias_beats_the_longest_prefix() {
        let table = [
            ("python:3.11", "host"),
            ("any/*", "*"),
            ("docker.io/*", "mirror.test/*"),
            ("docker.io/swebench/*", "bench.test/*"),
        ];
        let table = BTreeMap::from(table.map(|(from, to)| (from.to_owned(), to.to_owned())));
        let aliases = ImageAliases::try_from(table).unwrap();
        for (asked, given, vouched) in [
            (" python:3.11\n", "host", true),
            ("python:3.12", "mirror.test/library/python:3.12", true),
            ("swebench/task:1", "bench.test/task:1", true),
            ("other.test/a", "other.test/a", false),
            ("any/other.test/a", "other.test/a", false),
            ("host", "host", false),
        ] {
            let image = Image { reference: asked.into(), ..Image::default() };
            let image = aliases.resolve(image, None);
            assert_eq!((image.reference.as_str(), image.vouched), (given, vouched));
        }
    }
}
