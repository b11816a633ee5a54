//! Starts that wait for room.
//!
//! The queue is the rows that say `queued`. A start's variables and registry login are never stored,
//! so only the replica that took it can carry it out. Each replica therefore works out the same order
//! from the rows, and wakes its own starts when it is their turn. Admission has the last word.

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use sandgate_model::SandboxId;
use sandgate_store::{Tally, Waiter};
use tokio::sync::oneshot;

use crate::{
    Control, Result, now,
    room::{Line, Room, lines},
};

/// How far back it counts that a key has had a turn.
const TURNS_REMEMBERED: Duration = Duration::from_secs(60);

/// This replica's part of it.
#[derive(Default)]
pub(crate) struct Queue(Mutex<HashMap<String, oneshot::Sender<()>>>);

impl Queue {
    pub(crate) async fn turn(&self, id: &SandboxId) {
        let (wake, woken) = oneshot::channel();
        self.0.lock().insert(id.to_string(), wake);
        woken.await.ok();
    }

    fn is_empty(&self) -> bool {
        let mut waiting = self.0.lock();
        waiting.retain(|_, wake| !wake.is_closed());
        waiting.is_empty()
    }
}

impl Control {
    pub(crate) fn room<'a>(&'a self, tallies: &'a [Tally]) -> Room<'a> {
        let caps =
            self.sites.iter().filter_map(|site| Some((site.name.as_str(), site.max_sandboxes?)));
        Room::new(caps, &self.key_limits, tallies)
    }

    pub(crate) async fn advance_queue(self: Arc<Self>) -> Result<()> {
        if self.queue.is_empty() {
            return Ok(());
        }
        // The tallies are far shorter than the queue, and mostly show that nothing can move.
        let tallies = self.store.tallies().await?;
        if self.room(&tallies).serve(&lines(&tallies)).iter().all(|served| *served == 0) {
            return Ok(());
        }
        let waiters = self.store.waiters(now() - TURNS_REMEMBERED).await?;
        // Read again, so that one who was admitted meanwhile has not left the queue and also its room free.
        let tallies = self.store.tallies().await?;
        let groups = alike(&waiters);
        let lines = Vec::from_iter(groups.iter().map(|group| Line {
            key: group[0].owner.as_deref(),
            backends: &group[0].waits_for,
            length: group.len() as u32,
        }));
        let mut waiting = self.queue.0.lock();
        for (group, served) in groups.iter().zip(self.room(&tallies).serve(&lines)) {
            for wake in
                group[..served as usize].iter().filter_map(|waiter| waiting.remove(&waiter.id))
            {
                wake.send(()).ok();
            }
        }
        Ok(())
    }
}

/// Groups by key and backends, and keeps the order.
fn alike(waiters: &[Waiter]) -> Vec<Vec<&Waiter>> {
    let (mut groups, mut positions) = (Vec::<Vec<_>>::new(), HashMap::new());
    for waiter in waiters {
        let position = *positions.entry((&waiter.owner, &waiter.waits_for)).or_insert_with(|| {
            groups.push(Vec::new());
            groups.len() - 1
        });
        groups[position].push(waiter);
    }
    groups
}
