//! The tokens that open one sandbox, and the handle from which a gateway gets them back.
//!
//! E2B tells the envd token to anyone with the API key, but the traffic token only once. So the handle,
//! which is stored, holds the traffic token sealed under the envd token.

use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, Nonce, UnboundKey};
use sha2::{Digest, Sha256};

use super::api::Remote;
use crate::{BackendError, error::Result};

#[derive(Clone)]
pub(super) struct Access {
    /// E2B's id for the sandbox.
    pub id: String,
    pub envd_token: String,
    pub traffic_token: String,
}

/// E2B's id, from a handle.
pub(super) fn id_in(handle: &str) -> &str {
    handle.split('/').next().unwrap_or(handle)
}

impl Access {
    /// From the answer to a create or a connect.
    pub(super) fn new(remote: &Remote) -> Result<Self> {
        let missing = || {
            BackendError::permanent("E2B gave no access token, so anybody could use the sandbox")
        };
        Ok(Self {
            id: remote.id.clone(),
            envd_token: remote.envd_access_token.clone().ok_or_else(missing)?,
            traffic_token: remote.traffic_access_token.clone().unwrap_or_default(),
        })
    }

    /// From the answer to a get.
    pub(super) fn recover(remote: &Remote, handle: &str) -> Result<Self> {
        let access = Self::new(remote)?;
        let unseal = || {
            let mut sealed = hex::decode(handle.split_once('/')?.1).ok()?;
            let (key, nonce) = access.sealing_key()?;
            String::from_utf8(key.open_in_place(nonce, Aad::empty(), &mut sealed).ok()?.into()).ok()
        };
        let traffic_token = unseal()
            .ok_or_else(|| BackendError::permanent("E2B has changed the sandbox's token"))?;
        Ok(Self { traffic_token, ..access })
    }

    pub(super) fn handle(&self) -> String {
        let mut sealed = self.traffic_token.clone().into_bytes();
        let done = self.sealing_key().and_then(|(key, nonce)| {
            key.seal_in_place_append_tag(nonce, Aad::empty(), &mut sealed).ok()
        });
        format!("{}/{}", self.id, done.map(|()| hex::encode(sealed)).unwrap_or_default())
    }

    /// A copy of a sandbox has tokens of its own, and so a secret of its own.
    pub(super) fn agent_secret(&self) -> String {
        hex::encode(self.derive("agent"))
    }

    /// The key seals one text only, so the nonce can be fixed.
    fn sealing_key(&self) -> Option<(LessSafeKey, Nonce)> {
        let key = UnboundKey::new(&CHACHA20_POLY1305, &self.derive("handle")).ok()?;
        Some((LessSafeKey::new(key), Nonce::assume_unique_for_key([0; 12])))
    }

    fn derive(&self, purpose: &str) -> [u8; 32] {
        Sha256::digest(format!("sandgate {purpose} {}", self.envd_token)).into()
    }
}
