//! API keys. They are checked against a copy in memory, so no call waits for the database.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use parking_lot::RwLock;
use sandgate_link::wire::MessageMemory;
use sandgate_model::{Image, Sandbox, SandboxId};
use sandgate_store::{Key, Store};
use sha2::{Digest, Sha256};

use crate::{Error, Result, now};

const PREFIX: &str = "sg_";
/// No stored key can have this name.
const CONFIGURED_ADMIN: &str = "(admin)";

#[derive(Clone)]
pub struct Caller {
    key: Option<Arc<str>>,
    admin: bool,
    pub(crate) reply_memory: Option<Weak<dyn MessageMemory>>,
}

impl Caller {
    fn new(key: Option<&str>, admin: bool) -> Self {
        Self { key: key.map(Arc::from), admin, reply_memory: None }
    }

    /// Counts the replies of every sandbox that it uses against `memory`, for as long as that exists.
    pub fn with_reply_memory(self, memory: Weak<dyn MessageMemory>) -> Self {
        Self { reply_memory: Some(memory), ..self }
    }

    /// The key's name. `None` on a gateway that needs no key.
    pub fn key(&self) -> Option<&str> {
        self.key.as_deref()
    }

    pub fn require_admin(&self) -> Result<()> {
        if self.admin { Ok(()) } else { Err(Error::AdminOnly) }
    }

    /// The one owner whose things it sees, or `None` if it sees everybody's.
    pub fn scope(&self) -> Option<&str> {
        self.key().filter(|_| !self.admin)
    }

    /// An admin, or a user of this very machine, may send the gateway to a private registry.
    pub(crate) fn vouch_for(&self, image: Image) -> Image {
        Image { vouched: self.scope().is_none(), ..image }
    }

    pub(crate) fn sees(&self, owner: Option<&str>) -> bool {
        self.admin || self.key() == owner
    }

    pub(crate) fn require_sees(&self, sandbox: &Sandbox) -> Result<()> {
        let visible = self.sees(sandbox.owner.as_deref()).then_some(());
        visible.ok_or_else(|| Error::not_found("sandbox", &sandbox.id))
    }
}

pub struct Keys {
    store: Store,
    configured_admin: Option<String>,
    always_needed: bool,
    /// By the key's hash. `None` while no key is needed.
    callers: RwLock<Option<HashMap<String, Caller>>>,
}

impl Keys {
    pub(crate) async fn load(
        store: Store,
        admin_key: Option<&str>,
        always_needed: bool,
    ) -> Result<Self> {
        let configured_admin = admin_key.map(hash);
        let keys = Self { store, configured_admin, always_needed, callers: RwLock::default() };
        keys.reload().await.and(Ok(keys))
    }

    pub(crate) async fn reload(&self) -> Result<()> {
        let stored = self.store.keys().await?;
        let needed = self.always_needed || self.configured_admin.is_some() || !stored.is_empty();
        let in_use = stored.into_iter().filter(|key| key.revoked_at.is_none());
        let configured = self.configured_admin.clone();
        let callers = in_use
            .map(|key| (key.sha256, key.name, key.admin))
            .chain(configured.map(|sha256| (sha256, CONFIGURED_ADMIN.into(), true)))
            .map(|(sha256, name, admin)| (sha256, Caller::new(Some(&name), admin)));
        *self.callers.write() = needed.then(|| callers.collect());
        Ok(())
    }

    /// The caller with this key's name, unless that key is revoked.
    pub(crate) fn named(&self, owner: Option<&str>) -> Option<Caller> {
        let Some(name) = owner else { return Some(Caller::new(None, false)) };
        self.callers.read().as_ref()?.values().find(|caller| caller.key() == Some(name)).cloned()
    }

    pub(crate) fn names(&self) -> Vec<String> {
        let callers = self.callers.read();
        callers
            .iter()
            .flat_map(HashMap::values)
            .filter_map(|it| it.key().map(String::from))
            .collect()
    }

    pub fn are_needed(&self) -> bool {
        self.callers.read().is_some()
    }

    /// Takes the first of the offered secrets that is a key, since a proxy in front may add one of its own.
    pub fn authenticate(&self, offered: impl IntoIterator<Item: AsRef<str>>) -> Result<Caller> {
        let callers = self.callers.read();
        let Some(callers) = &*callers else { return Ok(Caller::new(None, true)) };
        let mut offered = offered.into_iter().peekable();
        offered.peek().ok_or(Error::KeyMissing)?;
        let caller = offered.find_map(|secret| callers.get(&hash(secret.as_ref())));
        caller.cloned().ok_or(Error::KeyUnknown)
    }

    /// Whether this text must be kept from sandboxes.
    pub(crate) fn is_key(&self, secret: &str) -> bool {
        // The prefix also covers a key that this replica has not heard of yet.
        secret.trim().starts_with(PREFIX)
            || self.authenticate([secret]).is_ok_and(|caller| caller.key.is_some())
    }
}

/// Returns the secret, which cannot be had again. A revoked key's name may be used again, and the new
/// key then owns what the old one did.
pub async fn create_key(store: &Store, name: &str, admin: bool) -> Result<String> {
    // Names go into labels and file names, as ids do.
    let name =
        name.parse::<SandboxId>().map_err(|cause| Error::invalid("name", cause))?.to_string();
    let secret = format!("{PREFIX}{}", hex::encode(rand::random::<[u8; 24]>()));
    let key = Key { name, sha256: hash(&secret), admin, created_at: now(), revoked_at: None };
    if store.insert_key(&key).await? {
        Ok(secret)
    } else {
        Err(Error::Conflict(format!("there is a key named `{}` already", key.name)))
    }
}

/// Keys are long and random, so a fast hash is enough.
fn hash(secret: &str) -> String {
    hex::encode(Sha256::digest(secret.trim()))
}
