//! Tokens that open one sandbox and nothing else.
//!
//! A token is a keyed hash of the sandbox's id. So it is never stored, checking it needs no database,
//! and whoever can read the database cannot make one.

use std::sync::Arc;

use hmac::{Hmac, KeyInit, Mac};
use sandgate_link::calls::Status;
use sandgate_model::{Sandbox, SandboxId, State};
use sha2::Sha256;
use tokio::sync::Mutex;

use crate::{Caller, Control, Error, Handle, Resend, Result, Upload};

/// What a token opens.
#[derive(Clone, Copy, Debug)]
pub enum Grant {
    /// Commands and files.
    Work,
    Ports,
}

/// Proof that a caller with no key may use this sandbox.
pub struct Ticket(SandboxId);

pub(crate) struct Tokens {
    keyed: Hmac<Sha256>,
    /// Anybody can set off a search of the database, so searches take turns.
    searching: Mutex<()>,
}

impl Tokens {
    pub(crate) fn new(secret: &str) -> Self {
        let keyed = Hmac::new_from_slice(secret.as_bytes()).expect("a key may have any length");
        Self { keyed, searching: Mutex::new(()) }
    }

    fn hash(&self, id: &SandboxId, grant: Grant) -> Hmac<Sha256> {
        self.keyed.clone().chain_update([grant as u8]).chain_update(id.as_str())
    }

    fn make(&self, id: &SandboxId, grant: Grant) -> String {
        hex::encode(self.hash(id, grant).finalize().into_bytes())
    }

    fn fits(&self, id: &SandboxId, grant: Grant, token: &str) -> bool {
        hex::decode(token).is_ok_and(|token| self.hash(id, grant).verify_slice(&token).is_ok())
    }
}

impl Control {
    /// The same for all of the sandbox's life.
    pub fn token(&self, sandbox: &Sandbox, grant: Grant) -> String {
        self.tokens.make(&sandbox.id, grant)
    }

    pub fn check_token(&self, id: &SandboxId, grant: Grant, token: &str) -> Option<Ticket> {
        self.tokens.fits(id, grant, token).then(|| Ticket(id.clone()))
    }

    /// For a signature, which does not say whose token made it. Tries `named` alone if there is one.
    pub async fn find_by_token(
        &self,
        named: Option<SandboxId>,
        signs: impl Fn(&str) -> bool,
    ) -> Result<Option<Ticket>> {
        let fits = |id: &SandboxId| signs(&self.tokens.make(id, Grant::Work));
        if named.is_some() {
            return Ok(named.filter(fits).map(Ticket));
        }
        if let Some(id) = self.links.ids().into_iter().find(fits) {
            return Ok(Some(Ticket(id)));
        }
        let _turn = self.tokens.searching.lock().await;
        let others = self.store.sandboxes_with_machines().await?;
        Ok(others.into_iter().filter_map(|id| id.parse().ok()).find(fits).map(Ticket))
    }

    /// A ticket for anybody, if the sandbox's ports are public.
    pub async fn public_ticket(&self, id: &SandboxId) -> Result<Option<Ticket>> {
        let public = match self.links.get(id) {
            Some(live) => live.sandbox.terms.public_ports,
            None => self.load(id).await?.terms.public_ports,
        };
        Ok(public.then(|| Ticket(id.clone())))
    }

    /// Resumes a paused sandbox if its terms say so.
    pub async fn redeem(self: &Arc<Self>, Ticket(id): &Ticket) -> Result<Handle> {
        if let Some(live) = self.links.get(id) {
            self.owner_of(&live.sandbox)?;
            return Ok(Handle::new(self, live));
        }
        let sandbox = self.load(id).await?;
        let owner = self.owner_of(&sandbox)?;
        if sandbox.state == State::Paused && sandbox.terms.wake_on_call {
            self.wake_for_call(&owner, id).await?;
        }
        self.handle(&owner, id).await
    }

    /// Fails unless the sandbox runs. It neither wakes the sandbox nor counts as a call.
    pub async fn check_health(self: &Arc<Self>, Ticket(id): &Ticket) -> Result<()> {
        let live = match self.links.get(id) {
            Some(live) => live,
            None => self.live(self.load(id).await?)?,
        };
        let handle = Handle::new(self, live);
        handle.send(Status { touch: false }, Resend::Freely, Upload::None).await.map(drop)
    }

    /// A key's tokens are revoked with it.
    fn owner_of(&self, sandbox: &Sandbox) -> Result<Caller> {
        self.keys.named(sandbox.owner.as_deref()).ok_or(Error::KeyUnknown)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_fits_one_sandbox_one_grant_and_one_secret() {
        let (tokens, id) = (Tokens::new("secret"), SandboxId::random());
        let token = tokens.make(&id, Grant::Ports);
        assert!(Tokens::new("secret").fits(&id, Grant::Ports, &token));

        assert!(!tokens.fits(&id, Grant::Work, &token));
        assert!(!tokens.fits(&SandboxId::random(), Grant::Ports, &token));
        assert!(!Tokens::new("another").fits(&id, Grant::Ports, &token));
        assert!(!tokens.fits(&id, Grant::Ports, &token[..8]));
        assert!(!tokens.fits(&id, Grant::Ports, ""));
    }
}
