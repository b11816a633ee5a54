//! Starts that wait for room.
//!
//! The queue is the rows that say `queued`. A start's variables and registry login are never stored,
//! so only the replica that took it can carry it out. Each replica therefore works out the same order
//! from the rows, and wakes its own starts when it is their turn. Admission then checks the caps again.

use std::{collections::HashMap, sync::Arc, time::Duration};

use derive_new::new;
use parking_lot::Mutex;
use sandgate_model::{
    SandboxId,
    scheduling::{Caps, QueueGroup},
};
use sandgate_store::{Store, Waiter};
use tokio::sync::oneshot;

use crate::{Result, now};

/// A key that was admitted within this time goes behind the keys that were not.
const ADMISSIONS_REMEMBERED: Duration = Duration::from_secs(60);

#[derive(new)]
pub(crate) struct Queue {
    store: Store,
    caps: Arc<Caps>,
    /// This replica's queued starts.
    #[new(default)]
    waiting: Mutex<HashMap<String, oneshot::Sender<()>>>,
}

impl Queue {
    pub(crate) async fn wait_for_turn(&self, id: &SandboxId) {
        let (wake, woken) = oneshot::channel();
        self.waiting.lock().insert(id.to_string(), wake);
        woken.await.ok();
    }

    /// Wakes this replica's starts that have room now.
    pub(crate) async fn advance(self: Arc<Self>) -> Result<()> {
        self.waiting.lock().retain(|_, wake| !wake.is_closed());
        let is_empty = self.waiting.lock().is_empty();
        // The tallies are far shorter than the queue, and mostly show that nothing can move.
        if is_empty || self.caps.admissible(&self.store.tallies().await?) == 0 {
            return Ok(());
        }
        let waiters = self.store.waiters(now() - ADMISSIONS_REMEMBERED).await?;
        // Read again, or a start that was admitted meanwhile would be in neither the queue nor the tallies.
        let tallies = self.store.tallies().await?;
        let groups = alike(&waiters);
        let demand = Vec::from_iter(groups.iter().map(|group| QueueGroup {
            key: group[0].owner.as_deref(),
            backends: &group[0].waits_for,
            length: group.len() as u32,
        }));
        let mut waiting = self.waiting.lock();
        for (group, served) in groups.iter().zip(self.caps.capacity(&tallies).serve(&demand)) {
            for wake in group[..served as usize].iter().filter_map(|it| waiting.remove(&it.id)) {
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
