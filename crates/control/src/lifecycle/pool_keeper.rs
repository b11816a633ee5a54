//! Keeps each size class at its share of its pool: fills it, trims it, and makes room for the queue.

use std::{collections::HashMap, sync::Arc};

use derive_new::new;
use sandgate_model::{
    EndReason, Sandbox, State,
    lifecycle::{Event, Report},
    scheduling::{Caps, POOL_OWNER, Tally},
};
use sandgate_store::{Filter, Page, Store};

use super::{
    attempt::NewMachine, connections::Connections, launcher::Launcher, machines::Machines,
};
use crate::{
    Result,
    backends::Backends,
    now,
    scheduler::{Admission, PoolSizeClass, Pools},
    tasks::Tasks,
};

/// Each class, with how many machines it is to hold.
type Shares<'a> = Vec<(&'a Arc<PoolSizeClass>, u32)>;

#[derive(new)]
pub(crate) struct PoolKeeper {
    store: Store,
    backends: Arc<Backends>,
    pools: Arc<Pools>,
    caps: Arc<Caps>,
    admission: Arc<Admission>,
    launcher: Arc<Launcher>,
    machines: Arc<Machines>,
    connections: Arc<Connections>,
    tasks: Tasks,
}

impl PoolKeeper {
    pub(crate) async fn fill(self: Arc<Self>) -> Result<()> {
        if self.pools.is_empty() {
            return Ok(());
        }
        let (shares, tallies) = (self.shares().await?, self.store.tallies().await?);
        self.make_room_for_queue(&tallies).await?;
        if shares.iter().any(|(class, places)| class.held(&tallies) > *places) {
            self.trim_to(&shares).await?;
        }
        for (class, places) in shares {
            for _ in 0..class.lacking(places, &tallies) {
                if !self.tasks.detach(&self, |this| this.add_to(class.clone(), places)).await? {
                    break;
                }
            }
        }
        Ok(())
    }

    /// Also ends the sandboxes of pools that have been changed or removed.
    pub(crate) async fn trim(self: Arc<Self>) -> Result<()> {
        self.trim_to(&self.shares().await?).await
    }

    /// Dials the machines that other replicas made, so that a start here finds the link open.
    pub(crate) async fn link(self: Arc<Self>) -> Result<()> {
        if !self.pools.is_empty() {
            self.pooled()
                .await?
                .into_iter()
                .for_each(|sandbox| self.connections.link_ahead(sandbox));
        }
        Ok(())
    }

    /// Demand goes through the database, so that replicas agree on it and it outlasts them.
    async fn shares(&self) -> Result<Shares<'_>> {
        let (classes, mut demand) = (self.pools.competing_classes(), HashMap::new());
        if !classes.is_empty() {
            let asked_for =
                classes.iter().filter(|it| it.take_demand()).map(|it| it.fingerprint.as_str());
            demand = self.store.pool_demand(&Vec::from_iter(asked_for), now()).await?;
        }
        Ok(self.pools.shares(&demand))
    }

    /// False if nothing more can be added now.
    async fn add_to(self: Arc<Self>, class: Arc<PoolSizeClass>, places: u32) -> Result<bool> {
        let Some((admitted, option)) = self.admission.admit_to_pool(&class, places).await? else {
            return Ok(false);
        };
        let (id, machine) = (
            admitted.sandbox.id.clone(),
            NewMachine {
                launch: class.launch.clone(),
                snapshot: None,
                env: None,
                entrypoint: false,
            },
        );
        let start = self.launcher.launch(admitted, vec![option], Some(machine));
        tokio::spawn(async move {
            // A sandbox that was trimmed before it ran has not failed.
            let worked = start.outcome().await.is_some()
                || matches!(self.store.sandbox(&id).await, Ok(Some(it)) if it.state() != State::Failed);
            class.note_fill(worked);
        });
        Ok(true)
    }

    /// Gives up pooled machines on a full backend for the queued starts that lack only room.
    async fn make_room_for_queue(&self, tallies: &[Tally]) -> Result<()> {
        // Machines that are being removed count as room that has been made already.
        let mut kept = Vec::from_iter(tallies.iter().filter(|it| !it.state.has_ended()).cloned());
        for position in 0..kept.len() {
            let Tally { pool: pool @ Some(_), state, .. } = kept[position].clone() else {
                continue;
            };
            let (before, count) =
                (self.caps.admissible(&kept), std::mem::take(&mut kept[position].count));
            let needed = self.caps.admissible(&kept).saturating_sub(before).min(count);
            kept[position].count = count - needed;
            if needed > 0 {
                let pooled = self.pooled().await?;
                let alike =
                    pooled.iter().filter(|it| it.state() == state && it.placement.pool == pool);
                for sandbox in alike.take(needed as usize) {
                    self.end(sandbox, "a queued start needed its room").await?;
                }
            }
        }
        Ok(())
    }

    /// Every replica keeps the oldest, so together they end no more than one replica would.
    async fn trim_to(&self, shares: &Shares<'_>) -> Result<()> {
        let mut wanted: HashMap<_, _> =
            shares.iter().map(|(it, places)| (&it.fingerprint, *places)).collect();
        let pooled = self.pooled().await?;
        for sandbox in pooled.iter().rev() {
            match sandbox.placement.pool.as_ref().and_then(|pool| wanted.get_mut(pool)) {
                Some(places) if *places > 0 => *places -= 1,
                _ => self.end(sandbox, "its pool no longer needs it").await?,
            }
        }
        Ok(())
    }

    /// The pools' sandboxes that this gateway can reach, newest first.
    async fn pooled(&self) -> Result<Vec<Sandbox>> {
        let states = vec![State::Starting, State::Running];
        let filter = Filter { owner: Some(POOL_OWNER.into()), states, ..Filter::default() };
        let mut pooled = self.store.sandboxes(&filter, &Page::ALL).await?;
        pooled.retain(|sandbox| self.backends.of(sandbox).is_ok());
        Ok(pooled)
    }

    async fn end(&self, sandbox: &Sandbox, why: &str) -> Result<()> {
        let ended =
            Report::Ended { reason: EndReason::Requested, detail: Some(why.into()), at: now() };
        self.machines.apply_in_background(&sandbox.id, Event::about(sandbox, ended)).await
    }
}
