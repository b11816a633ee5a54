//! Keeping each shelf at its share of its pool: filling it, trimming it, and making way for the queue.

use std::{collections::HashMap, sync::Arc};

use sandgate_link::calls::Env;
use sandgate_model::{EndReason, Sandbox, SandboxId, State};
use sandgate_store::Tally;

use super::{POOL_OWNER, Shelf};
use crate::{
    Control, Error, Filter, Page, Result, admission::Admitted, journey::Work, now, room::lines,
};

/// Each shelf, with how many machines it is to hold.
type Shares<'a> = Vec<(&'a Arc<Shelf>, u32)>;

impl Control {
    pub(crate) async fn fill_pools(self: Arc<Self>) -> Result<()> {
        if self.pools.0.is_empty() {
            return Ok(());
        }
        let shares = self.shares().await?;
        let tallies = self.store.tallies().await?;
        self.make_way(&tallies).await?;
        if shares.iter().any(|(shelf, places)| shelf.held(&tallies) > *places) {
            self.trim(&shares).await?;
        }
        for (shelf, places) in shares {
            for _ in 0..shelf.lacking(places, &tallies) {
                let shelf = shelf.clone();
                if !self.detached(|control| control.add_to(shelf, places)).await? {
                    break;
                }
            }
        }
        Ok(())
    }

    /// Ends what pools hold that have been changed or removed.
    pub(crate) async fn trim_pools(self: Arc<Self>) -> Result<()> {
        self.trim(&self.shares().await?).await
    }

    /// Dials the machines that other replicas made, so that a start here finds the link open.
    pub(crate) async fn link_to_pools(self: Arc<Self>) -> Result<()> {
        if self.pools.0.is_empty() {
            return Ok(());
        }
        for sandbox in self.pooled().await? {
            let is_new = self.links.get(&sandbox.id).is_none()
                && !self.starts.lock().contains_key(&sandbox.id);
            if is_new && let Ok(live) = self.live(sandbox) {
                let control = self.clone();
                tokio::spawn(async move { control.link(&live).await.is_ok() });
            }
        }
        Ok(())
    }

    /// Demand goes through the database, so that replicas agree on it and it outlasts them.
    async fn shares(&self) -> Result<Shares<'_>> {
        let mut demand = HashMap::new();
        let divided = self.pools.0.iter().filter(|pool| pool.shelves.len() > 1);
        if divided.clone().next().is_some() {
            let shelves = divided.flat_map(|pool| &pool.shelves);
            let asked_for = shelves.filter(|it| it.take_demand()).map(|it| it.fingerprint.as_str());
            let asked_for = Vec::from_iter(asked_for);
            demand = self.store.pool_demand(&asked_for, now()).await?;
        }
        let shares = self.pools.0.iter().flat_map(|it| it.shelves.iter().zip(it.shares(&demand)));
        Ok(shares.collect())
    }

    /// False if the shelf is full, or there is no room or money for more. A pool never queues.
    async fn add_to(self: Arc<Self>, shelf: Arc<Shelf>, places: u32) -> Result<bool> {
        let mut transaction = self.store.begin().await?;
        let tallies = transaction.tallies().await?;
        let mut room = self.room(&tallies);
        room.serve(&lines(&tallies));
        if shelf.lacking(places, &tallies) == 0 || !room.on_backend(&shelf.site.name) {
            return Ok(false);
        }
        let (mut sandbox, candidate) = shelf.draft();
        self.start_on(&mut sandbox, &candidate);
        // Its own id stays with the record of its idle time; the machine's goes to whoever takes it.
        sandbox.placement.machine = Some(SandboxId::random());
        match transaction.insert(&sandbox).await.map_err(Error::from) {
            Err(Error::OverBudget(_)) => return Ok(false),
            inserted => inserted?,
        };
        transaction.commit().await?;

        let (control, id) = (self.clone(), sandbox.id.clone());
        let work = Work::Create { launch: shelf.launch.clone().into(), env: Env::new() };
        let start =
            self.boot_in_background(Admitted { sandbox, heir_of: None }, vec![candidate], work);
        tokio::spawn(async move {
            // One that was given up before it ran has not failed.
            let worked = start.outcome().await.is_some()
                || control.load(&id).await.is_ok_and(|it| it.state != State::Failed);
            shelf.note_fill(worked);
        });
        Ok(true)
    }

    /// Gives up pooled machines on a full backend for the queued starts that lack only room.
    async fn make_way(self: &Arc<Self>, tallies: &[Tally]) -> Result<()> {
        let queue = lines(tallies);
        if queue.is_empty() {
            return Ok(());
        }
        let served = |kept: &[Tally]| self.room(kept).serve(&lines(kept)).iter().sum::<u32>();
        // Machines that are being removed are room already made.
        let mut kept = Vec::from_iter(tallies.iter().filter(|it| !it.state.has_ended()).cloned());
        for position in 0..kept.len() {
            let (Some(pool), state) = (kept[position].pool.clone(), kept[position].state) else {
                continue;
            };
            let (before, count) = (served(&kept), std::mem::take(&mut kept[position].count));
            let needed = served(&kept).saturating_sub(before).min(count);
            kept[position].count = count - needed;
            if needed > 0 {
                let pooled = self.pooled().await?;
                let alike = pooled
                    .iter()
                    .filter(|it| it.state == state && it.placement.pool.as_ref() == Some(&pool));
                for sandbox in alike.take(needed as usize) {
                    self.retire_pooled(sandbox, "a queued start needed its room").await?;
                }
            }
        }
        Ok(())
    }

    /// Every replica keeps the oldest, so together they end no more than one would.
    async fn trim(self: &Arc<Self>, shares: &Shares<'_>) -> Result<()> {
        let mut wanted: HashMap<_, _> =
            shares.iter().map(|(shelf, places)| (&shelf.fingerprint, *places)).collect();
        let pooled = self.pooled().await?;
        for sandbox in pooled.iter().rev() {
            match sandbox.placement.pool.as_ref().and_then(|pool| wanted.get_mut(pool)) {
                Some(places) if *places > 0 => *places -= 1,
                _ => self.retire_pooled(sandbox, "its pool no longer needs it").await?,
            }
        }
        Ok(())
    }

    /// Those that this gateway can reach, newest first.
    async fn pooled(&self) -> Result<Vec<Sandbox>> {
        let states = vec![State::Starting, State::Running];
        let filter = Filter { owner: Some(POOL_OWNER.into()), states, ..Filter::default() };
        let mut pooled = self.store.sandboxes(&filter, &Page::ALL).await?;
        pooled.retain(|sandbox| self.site_of(sandbox).is_ok());
        Ok(pooled)
    }

    async fn retire_pooled(self: &Arc<Self>, sandbox: &Sandbox, why: &str) -> Result<()> {
        self.end_soon(&sandbox.id, EndReason::Requested, why, |_| true).await
    }
}
