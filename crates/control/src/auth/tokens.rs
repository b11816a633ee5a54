//! Tokens that open one sandbox and nothing else.
//!
//! A token is a keyed hash of the sandbox's id. So it is never stored, checking it needs no database,
//! and whoever can read the database cannot make one.

use hmac::{Hmac, KeyInit, Mac};
use sandgate_model::{DeploymentId, SandboxId};
use sha2::Sha256;

/// What a token opens.
#[derive(Clone, Copy, Debug)]
pub enum Grant {
    /// Commands and files.
    Work,
    Ports,
}

/// Proof that a caller with no key may use this sandbox.
pub struct Ticket(pub(crate) SandboxId);

impl Ticket {
    pub fn sandbox(&self) -> &SandboxId {
        &self.0
    }
}

pub struct Tokens(Hmac<Sha256>);

impl Tokens {
    pub(crate) fn new(deployment: &DeploymentId, secret: &str) -> Self {
        // The salt keeps a tenant from testing guesses at the secret against a token.
        let salted = format!("{deployment}{secret}");
        Self(Hmac::new_from_slice(salted.as_bytes()).expect("a key may have any length"))
    }

    /// The token is the same for all of the sandbox's life. Give it only to a caller who sees the sandbox.
    pub fn issue(&self, id: &SandboxId, grant: Grant) -> String {
        hex::encode(self.hash(id, grant).finalize().into_bytes())
    }

    pub fn check(&self, id: &SandboxId, grant: Grant, token: &str) -> Option<Ticket> {
        self.hash(id, grant).verify_slice(&hex::decode(token).ok()?).ok()?;
        Some(Ticket(id.clone()))
    }

    fn hash(&self, id: &SandboxId, grant: Grant) -> Hmac<Sha256> {
        self.0.clone().chain_update([grant as u8]).chain_update(id.as_str())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_fits_one_sandbox_one_grant_and_one_secret() {
        let (deployment, id) = (DeploymentId::random(), SandboxId::random());
        let token = Tokens::new(&deployment, "secret").issue(&id, Grant::Ports);
        let fits = |secret, id, grant, token| {
            Tokens::new(&deployment, secret).check(id, grant, token).is_some()
        };
        assert!(fits("secret", &id, Grant::Ports, &token));

        let other = SandboxId::random();
        assert!(!fits("secret", &id, Grant::Work, &token));
        assert!(!fits("secret", &other, Grant::Ports, &token));
        assert!(!fits("another", &id, Grant::Ports, &token));
        assert!(!fits("secret", &id, Grant::Ports, &token[..8]));
        assert!(!fits("secret", &id, Grant::Ports, ""));
    }
}
