//! The tokens that give access to one sandbox, and the handle from which a gateway recovers them.
//!
//! E2B gives the envd token to anyone with the API key, but returns the traffic token only once.
//! The handle, which the gateway stores, therefore contains the traffic token encrypted with a key
//! derived from the envd token.

use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, Nonce, UnboundKey};
use sha2::{Digest, Sha256};

use super::api::SandboxInfo;
use crate::{BackendError, error::Result};

#[derive(Clone)]
pub(super) struct SandboxTokens {
    /// E2B's id for the sandbox.
    pub id: String,
    pub envd_token: String,
    pub traffic_token: String,
}

/// Extracts E2B's id for the sandbox from a handle.
pub(super) fn id_from_handle(handle: &str) -> &str {
    handle.split('/').next().unwrap_or(handle)
}

impl SandboxTokens {
    /// Takes the tokens from the response to a create or connect call.
    pub(super) fn new(info: &SandboxInfo) -> Result<Self> {
        let missing = || {
            BackendError::permanent("E2B gave no access token, so anybody could use the sandbox")
        };
        Ok(Self {
            id: info.id.clone(),
            envd_token: info.envd_access_token.clone().ok_or_else(missing)?,
            traffic_token: info.traffic_access_token.clone().unwrap_or_default(),
        })
    }

    /// Takes the envd token from the response to a get call, and decrypts the traffic token in
    /// `handle`.
    pub(super) fn recover(info: &SandboxInfo, handle: &str) -> Result<Self> {
        let tokens = Self::new(info)?;
        let unseal = || {
            let mut sealed = hex::decode(handle.split_once('/')?.1).ok()?;
            let (key, nonce) = tokens.sealing_key()?;
            String::from_utf8(key.open_in_place(nonce, Aad::empty(), &mut sealed).ok()?.into()).ok()
        };
        let traffic_token = unseal()
            .ok_or_else(|| BackendError::permanent("E2B has changed the sandbox's token"))?;
        Ok(Self { traffic_token, ..tokens })
    }

    pub(super) fn handle(&self) -> String {
        let mut sealed = self.traffic_token.clone().into_bytes();
        let done = self.sealing_key().and_then(|(key, nonce)| {
            key.seal_in_place_append_tag(nonce, Aad::empty(), &mut sealed).ok()
        });
        format!("{}/{}", self.id, done.map(|()| hex::encode(sealed)).unwrap_or_default())
    }

    /// The secret that the sandbox agent requires. A copy of a sandbox has different tokens, and
    /// therefore a different secret.
    pub(super) fn agent_secret(&self) -> String {
        hex::encode(self.derive("agent"))
    }

    /// The key only ever encrypts one plaintext, so a fixed nonce is safe.
    fn sealing_key(&self) -> Option<(LessSafeKey, Nonce)> {
        let key = UnboundKey::new(&CHACHA20_POLY1305, &self.derive("handle")).ok()?;
        Some((LessSafeKey::new(key), Nonce::assume_unique_for_key([0; 12])))
    }

    fn derive(&self, purpose: &str) -> [u8; 32] {
        Sha256::digest(format!("sandgate {purpose} {}", self.envd_token)).into()
    }
}
