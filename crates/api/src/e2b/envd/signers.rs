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

pub(super) enum Search {
    Found(Ticket),
    NotFound,
    /// Only the recent tokens were tried.
    Skipped,
}

#[derive(Default)]
pub struct Signers {
    /// The most recently issued tokens, newest first.
    recent: Mutex<VecDeque<(SandboxId, String)>>,
    /// When enough time will have passed to bring past failed searches within their share.
    debt_cleared_at: Mutex<Option<Instant>>,
    /// Lets one search at a time read the database.
    reading: tokio::sync::Mutex<()>,
}

/// The time that one search has worked. It is charged when dropped, so also if the caller hangs up.
struct SearchCost<'a> {
    signers: &'a Signers,
    spent: Duration,
    working_since: Option<Instant>,
}

impl Drop for SearchCost<'_> {
    fn drop(&mut self) {
        let (mut cleared_at, now) = (self.signers.debt_cleared_at.lock(), Instant::now());
        let spent = self.spent + self.working_since.map_or(Duration::ZERO, |at| now - at);
        *cleared_at = Some(cleared_at.map_or(now, |at| at.max(now)) + spent * FAILED_SEARCH_SHARE);
    }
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
    ) -> Result<Search, Error> {
        let found =
            |id: &SandboxId| control.tokens.check(id, Grant::Work, &self.issue(control, id));
        let recent =
            self.recent.lock().iter().find(|(_, token)| signs(token)).map(|(id, _)| id.clone());
        if let Some(ticket) = recent.as_ref().and_then(found) {
            return Ok(Search::Found(ticket));
        }
        if !self.may_search() {
            return Ok(Search::Skipped);
        }
        let mut cost = SearchCost {
            signers: self,
            spent: Duration::ZERO,
            working_since: Some(Instant::now()),
        };
        let search = |ids: &[SandboxId], cost: &mut SearchCost| {
            let is_signer = |id: &&SandboxId| signs(&control.tokens.issue(id, Grant::Work));
            let ticket = block_in_place(|| ids.iter().find(is_signer)).and_then(found);
            let spent =
                cost.spent + cost.working_since.take().map_or(Duration::ZERO, |at| at.elapsed());
            cost.spent = if ticket.is_some() { Duration::ZERO } else { spent };
            ticket
        };
        // Try the sandboxes with an open link first, because they still work while the database is down.
        if let Some(ticket) = search(&control.sandboxes.linked(), &mut cost) {
            return Ok(Search::Found(ticket));
        }

        let _reading = self.reading.lock().await;
        if !self.may_search() {
            return Ok(Search::Skipped);
        }
        cost.working_since = Some(Instant::now());
        let live = store.sandboxes_with_machines().await?;
        let ids = Vec::from_iter(live.iter().filter_map(|id| id.parse().ok()));
        // If all fit, all are remembered, so a flood cannot keep out a right signature.
        if ids.len() <= RECENT_TOKENS {
            let with_token = |id: &SandboxId| (id.clone(), control.tokens.issue(id, Grant::Work));
            let mut all = VecDeque::from_iter(ids.iter().map(with_token));
            let mut recent = self.recent.lock();
            all.extend(
                recent
                    .drain(..)
                    .filter(|(id, _)| !live.contains(id.as_str()))
                    .take(RECENT_TOKENS - ids.len()),
            );
            *recent = all;
        }
        Ok(search(&ids, &mut cost).map_or(Search::NotFound, Search::Found))
    }

    fn may_search(&self) -> bool {
        self.debt_cleared_at.lock().is_none_or(|at| at < Instant::now() + FAILED_SEARCH_BURST)
    }
}
