//! Limits on what a key keeps without being billed for it: paused sandboxes and snapshots.

use std::{collections::HashMap, sync::Arc};

use derive_new::new;
use parking_lot::Mutex;
use sandgate_model::scheduling::Caps;
use sandgate_store::Store;

use crate::{Error, Result};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Kept {
    /// With the stopped sandboxes that keep their files.
    Paused,
    Snapshots,
}

type Account = (Option<String>, Kept);

#[derive(new)]
pub(crate) struct Quotas {
    store: Store,
    caps: Arc<Caps>,
    /// The pauses and snapshots that this replica has begun, which the store does not count yet.
    #[new(default)]
    in_progress: Mutex<HashMap<Account, u64>>,
}

/// A place under a key's limit. Hold it until the store has the new row.
pub(crate) struct Claim<'a>(&'a Quotas, Account);

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        self.0.in_progress.lock().entry(self.1.clone()).and_modify(|count| *count -= 1);
    }
}

impl Quotas {
    pub(crate) async fn claim(&self, owner: Option<&str>, kept: Kept) -> Result<Claim<'_>> {
        let (limits, account) = (&self.caps.keys, (owner.map(String::from), kept));
        let begun =
            *self.in_progress.lock().entry(account.clone()).and_modify(|n| *n += 1).or_insert(1);
        let claim = Claim(self, account);
        let (stored, most) = match kept {
            Kept::Paused => (self.store.count_paused(owner).await?, limits.max_paused(owner)),
            Kept::Snapshots => {
                (self.store.count_snapshots(owner).await?, limits.max_snapshots(owner))
            }
        };
        if stored + begun <= most.into() {
            return Ok(claim);
        }
        let things = match kept {
            Kept::Paused => "sandboxes paused or stopped (max_paused)",
            Kept::Snapshots => "snapshots (max_snapshots)",
        };
        Err(Error::OverQuota(format!("this key may keep {most} {things}; remove one first")))
    }
}
