//! Limits on what a key keeps without being billed for it: paused sandboxes and snapshots.

use std::collections::HashMap;

use parking_lot::Mutex;

use crate::{Control, Error, Result};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Kept {
    Paused,
    Snapshots,
}

type Account = (Option<String>, Kept);

/// The pauses and snapshots that this replica has begun, which the store does not count yet.
#[derive(Default)]
pub(crate) struct InProgress(Mutex<HashMap<Account, u64>>);

/// A place under a key's limit. Hold it until the store has the new row.
pub(crate) struct Claim<'a>(&'a InProgress, Account);

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        self.0.0.lock().entry(self.1.clone()).and_modify(|count| *count -= 1);
    }
}

impl Control {
    pub(crate) async fn claim(&self, owner: Option<&str>, kept: Kept) -> Result<Claim<'_>> {
        let (all, account) = (&self.keeping, (owner.map(String::from), kept));
        let begun =
            *all.0.lock().entry(account.clone()).and_modify(|count| *count += 1).or_insert(1);
        let claim = Claim(all, account);
        let (stored, most, things, setting) = match kept {
            Kept::Paused => {
                let stored = self.store.count_paused(owner).await?;
                (
                    stored,
                    self.key_limits.max_paused(owner),
                    "sandboxes paused or stopped",
                    "max_paused",
                )
            }
            Kept::Snapshots => {
                let stored = self.store.count_snapshots(owner).await?;
                (stored, self.key_limits.max_snapshots(owner), "snapshots", "max_snapshots")
            }
        };
        if stored + begun > most.into() {
            let message =
                format!("this key may keep {most} {things} ({setting}); remove one first");
            return Err(Error::OverQuota(message));
        }
        Ok(claim)
    }
}
