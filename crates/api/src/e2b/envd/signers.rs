//! Finds the sandbox whose token signed a URL.
//!
//! With `E2B_SANDBOX_URL` set, a signed URL does not name its sandbox, so tokens must be tried one
//! by one. Anyone can send a wrong signature, so that work is bounded: a fixed number of recent
//! tokens is tried first, and failed searches of all sandboxes may use only a fixed share of the
//! time.

use std::{collections::VecDeque, time::Duration};

use parking_lot::Mutex;
use sandgate_control::{Control, Error, Grant, Ticket};
use sandgate_model::SandboxId;
use sandgate_store::Store;
use tokio::{task::block_in_place, time::Instant};

const RECENT_TOKENS: usize = 1024;
/// Failed searches may use 1/N of this replica's time.
const FAILED_SEARCH_SHARE: u32 = 20;
/// The burst allowance: searches are refused once `debt_cleared_at` is this far in the future.
const FAILED_SEARCH_BURST: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Signers {
    /// The most recently issued tokens, newest first.
    recent: Mutex<VecDeque<(SandboxId, String)>>,
    /// When enough time will have passed to bring past failed searches within their share.
    debt_cleared_at: Mutex<Option<Instant>>,
    /// Lets one search at a time read the database.
    reading: tokio::sync::Mutex<()>,
}

impl Signers {
    /// Issues the sandbox's token for commands and files, and remembers it as a likely signer of URLs.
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
        // Try the sandboxes with an open link first, because they still work while the database is down.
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
            let (mut debt_cleared_at, now) = (self.debt_cleared_at.lock(), Instant::now());
            let debt = (spent + began.elapsed()) * FAILED_SEARCH_SHARE;
            *debt_cleared_at = Some(debt_cleared_at.map_or(now, |at| at.max(now)) + debt);
        }
        Ok(found)
    }

    fn may_search(&self) -> bool {
        self.debt_cleared_at.lock().is_none_or(|at| at < Instant::now() + FAILED_SEARCH_BURST)
    }
}
