//! Finds the sandbox behind a signed URL.
//!
//! With `E2B_SANDBOX_URL` set, such a URL names no sandbox, so tokens must be tried one by one. Anybody can
//! send a wrong signature. Its work is therefore constant: it is tried against a fixed number of recent
//! tokens, and searches of all sandboxes that find nothing share a fixed part of this replica's time.

use std::{collections::VecDeque, time::Duration};

use parking_lot::Mutex;
use sandgate_control::{Control, Error, Grant, Ticket};
use sandgate_model::SandboxId;
use sandgate_store::Store;
use tokio::{task::block_in_place, time::Instant};

const RECENT_TOKENS: usize = 1024;
/// Failed searches may take one part in this many of the time.
const FAILED_SEARCH_SHARE: u32 = 20;
/// How far ahead of that share they may get.
const FAILED_SEARCH_BURST: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Signers {
    /// Newest first.
    recent: Mutex<VecDeque<(SandboxId, String)>>,
    /// When the failed searches so far are back within their share of the time.
    paid_at: Mutex<Option<Instant>>,
    /// Lets one search at a time read the database.
    reading: tokio::sync::Mutex<()>,
}

impl Signers {
    /// The sandbox's token for commands and files, which may now be used to sign URLs.
    pub(in crate::e2b) fn issue(&self, control: &Control, id: &SandboxId) -> String {
        let token = control.tokens.issue(id, Grant::Work);
        let mut recent = self.recent.lock();
        recent.retain(|(known, _)| known != id);
        recent.push_front((id.clone(), token.clone()));
        recent.truncate(RECENT_TOKENS);
        token
    }

    /// `signs` says whether a token made the signature.
    pub(super) async fn find(
        &self,
        control: &Control,
        store: &Store,
        signs: impl Fn(&str) -> bool,
    ) -> Result<Option<Ticket>, Error> {
        if let Some((id, token)) = self.recent.lock().iter().find(|(_, token)| signs(token)) {
            return Ok(control.tokens.check(id, Grant::Work, token));
        }
        let search = |ids: Vec<SandboxId>| {
            let is_signer = |id: &SandboxId| signs(&control.tokens.issue(id, Grant::Work));
            let id = block_in_place(|| ids.into_iter().find(is_signer))?;
            control.tokens.check(&id, Grant::Work, &self.issue(control, &id))
        };
        if !self.may_search() {
            return Ok(None);
        }
        // The linked sandboxes come first, since they are served while the database is down.
        let began = Instant::now();
        if let Some(ticket) = search(control.sandboxes.linked()) {
            return Ok(Some(ticket));
        }
        let spent = began.elapsed();

        let _reading = self.reading.lock().await;
        if !self.may_search() {
            return Ok(None);
        }
        let began = Instant::now();
        let ids = store.sandboxes_with_machines().await?;
        let found = search(ids.iter().filter_map(|id| id.parse().ok()).collect());
        if found.is_none() {
            let (mut paid_at, now) = (self.paid_at.lock(), Instant::now());
            let debt = (spent + began.elapsed()) * FAILED_SEARCH_SHARE;
            *paid_at = Some(paid_at.map_or(now, |at| at.max(now)) + debt);
        }
        Ok(found)
    }

    fn may_search(&self) -> bool {
        self.paid_at.lock().is_none_or(|at| at < Instant::now() + FAILED_SEARCH_BURST)
    }
}
