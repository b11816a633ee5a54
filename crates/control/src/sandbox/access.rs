//! Turns a caller's key or token into a [`Handle`].

use std::{sync::Arc, time::Duration};

use derive_new::new;
use sandgate_link::calls::Status;
use sandgate_model::{Phase, Sandbox, SandboxId};

use super::handle::{Client, Handle, Resend, Upload};
use crate::{
    Error, Result,
    auth::{Caller, Keys, Ticket},
    lifecycle::{Deadlines, Records},
    links::Links,
};

/// How long a paused sandbox runs after a call has resumed it.
const RESUMED_FOR: Duration = Duration::from_secs(300);

#[derive(new)]
#[new(visibility = "pub(crate)")]
pub struct Sandboxes {
    client: Arc<Client>,
    records: Arc<Records>,
    links: Arc<Links>,
    deadlines: Arc<Deadlines>,
    keys: Arc<Keys>,
}

impl Sandboxes {
    /// Waits for a sandbox that is starting.
    pub async fn handle(&self, caller: &Caller, id: &SandboxId) -> Result<Handle> {
        let entry = match self.links.get(id) {
            Some(entry) => entry,
            None => self.links.insert(self.records.running(caller, id).await?, None)?,
        };
        caller.require_sees(&entry.sandbox)?;
        if entry.sandbox.placement.pool.is_some() {
            return Err(Error::Conflict(format!("sandbox {id} is a pool's, and must stay unused")));
        }
        Ok(Handle::new(self.client.clone(), entry, caller.reply_memory.clone()))
    }

    /// The sandbox's owner, for whom the ticket's holder acts. Resumes a paused sandbox if its terms say so.
    pub async fn redeem(&self, Ticket(id): &Ticket) -> Result<Caller> {
        // A key's tokens are revoked with it.
        let owner_of = |it: &Sandbox| self.keys.named(it.owner.as_deref()).ok_or(Error::KeyUnknown);
        if let Some(entry) = self.links.get(id) {
            return owner_of(&entry.sandbox);
        }
        let sandbox = self.records.load(id).await?;
        let owner = owner_of(&sandbox)?;
        if sandbox.phase == Phase::Paused && sandbox.terms.wake_on_call {
            self.deadlines.keep_running(&owner, id, RESUMED_FOR).await?;
        }
        Ok(owner)
    }

    /// The running sandboxes that this replica serves even while the database is down.
    pub fn linked(&self) -> Vec<SandboxId> {
        self.links.ids()
    }

    /// A ticket for anybody, if the sandbox's ports are public.
    pub async fn public_ticket(&self, id: &SandboxId) -> Result<Option<Ticket>> {
        let is_public = match self.links.get(id) {
            Some(entry) => entry.sandbox.terms.public_ports,
            None => self.records.load(id).await?.terms.public_ports,
        };
        Ok(is_public.then(|| Ticket(id.clone())))
    }

    /// Fails unless the sandbox runs. It neither resumes the sandbox nor counts as a call.
    pub async fn check_health(&self, Ticket(id): &Ticket) -> Result<()> {
        let handle =
            Handle::new(self.client.clone(), self.client.connections.entry(id).await?, None);
        handle.send(Status { touch: false }, Resend::Freely, Upload::None).await.map(drop)
    }
}
