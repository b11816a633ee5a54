//! Reads the logins in Docker's `config.json`. No error quotes a secret from the file.

use std::{
    collections::BTreeMap,
    env, fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow};
use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use rustix::fs::{Access, access};
use sandgate_backends::IDENTITY_TOKEN_USER;
use sandgate_model::{CredentialHelper, CredentialSource, Credentials, DOCKER_HUB};
use serde::Deserialize;

use super::parse_registry;

/// The name under which Docker stores Docker Hub's login in a helper.
const DOCKER_HUB_SERVER: &str = "https://index.docker.io/v1/";

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct File {
    auths: Option<BTreeMap<String, Auth>>,
    creds_store: Option<String>,
    cred_helpers: Option<BTreeMap<String, String>>,
}

#[derive(Deserialize)]
struct Auth {
    /// `username:password` in base64.
    auth: Option<String>,
    username: Option<String>,
    password: Option<String>,
    identitytoken: Option<String>,
}

/// What the file says about one registry.
pub(super) enum Entry {
    Inline(Credentials),
    Helper { name: String, server: String },
}

/// Returns the entries by registry. As in Docker, `credHelpers` takes precedence over `credsStore`,
/// and that over a password in `auths`.
pub(super) fn read(path: &Path) -> Result<BTreeMap<String, Entry>> {
    let path = match (path.strip_prefix("~"), env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => path.to_owned(),
    };
    let text = fs::read_to_string(if path.is_dir() { path.join("config.json") } else { path })?;
    let file = match text.trim_start_matches('\u{feff}').trim() {
        "" => File::default(),
        text => serde_json::from_str(text).map_err(|error| {
            anyhow!("not Docker's config.json, at line {} column {}", error.line(), error.column())
        })?,
    };

    let mut helpers = BTreeMap::new();
    for (server, name) in file.cred_helpers.unwrap_or_default() {
        helpers.extend(parse_registry(&server).map(|registry| (registry, (name, server))));
    }
    let store = file.creds_store.filter(|name| !name.is_empty());
    let mut entries = BTreeMap::new();
    // Of several spellings of one registry, Docker uses its own. That one goes last, and so wins.
    let mut auths = Vec::from_iter(file.auths.unwrap_or_default());
    auths.sort_by_key(|(server, _)| (server == DOCKER_HUB_SERVER, !server.contains('/')));
    for (server, auth) in auths {
        let Some(registry) = parse_registry(&server) else { continue };
        // An empty name in `credHelpers` exempts a registry from `credsStore`.
        let entry = match store.clone().filter(|_| !helpers.contains_key(&registry)) {
            Some(name) => Some(Entry::Helper { name, server }),
            None => auth.credentials().with_context(|| format!("`{server}`"))?.map(Entry::Inline),
        };
        entries.extend(entry.map(|entry| (registry, entry)));
    }
    for (registry, (name, server)) in helpers.into_iter().filter(|(_, it)| !it.0.is_empty()) {
        let server = if registry == DOCKER_HUB { DOCKER_HUB_SERVER.into() } else { server };
        entries.insert(registry, Entry::Helper { name, server });
    }
    Ok(entries)
}

impl Auth {
    fn credentials(self) -> Result<Option<Credentials>> {
        let [auth, mut username, mut password, identitytoken] =
            [self.auth, self.username, self.password, self.identitytoken]
                .map(Option::unwrap_or_default);
        if !auth.is_empty() {
            let bytes = BASE64_STANDARD_NO_PAD.decode(auth.trim().trim_end_matches('=')).ok();
            let text = bytes.and_then(|bytes| String::from_utf8(bytes).ok()).unwrap_or_default();
            let (user, secret) =
                text.split_once(':').context("`auth` is not `username:password` in base64")?;
            (username, password) = (user.into(), secret.trim_end_matches(['\r', '\n']).into());
        }
        if !identitytoken.is_empty() {
            (username, password) = (IDENTITY_TOKEN_USER.into(), identitytoken);
        }
        Ok((!password.is_empty()).then_some(Credentials { username, password }))
    }
}

impl Entry {
    /// Fails if the entry's helper is not installed.
    pub(super) fn into_source(self) -> Result<CredentialSource> {
        match self {
            Self::Inline(credentials) => Ok(CredentialSource::Fixed(credentials)),
            Self::Helper { name, server } => {
                let name = format!("docker-credential-{name}");
                let program = find_program(&name)
                    .with_context(|| format!("`{server}` needs `{name}`, which is not in PATH"))?;
                Ok(CredentialSource::Helper(CredentialHelper { program, server }))
            }
        }
    }
}

fn find_program(name: &str) -> Option<PathBuf> {
    env::split_paths(&env::var_os("PATH")?)
        .map(|folder| folder.join(name))
        .find(|path| path.is_file() && access(path, Access::EXEC_OK).is_ok())
}
