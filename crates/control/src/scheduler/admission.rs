//! The transaction that lets a sandbox start: it finds room or queues it, and the store checks its budgets.
//!
//! Counting takes the one lock that all replicas share, so it is done only for a start that has a cap.

use std::sync::Arc;

use derive_new::new;
use jiff::Timestamp;
use sandgate_model::{
    Phase, Resources, Sandbox, SandboxId, Start, Verdict,
    lifecycle::{self, Event, Limits},
    scheduling::{Caps, queue_groups},
};
use sandgate_store::{Store, Transaction};

use super::{planner::Candidate, pools::PoolSizeClass};
use crate::{Error, Result, backends::Backends, now};

#[derive(new)]
pub(crate) struct Admission {
    store: Store,
    backends: Arc<Backends>,
    caps: Arc<Caps>,
    limits: Limits,
}

/// A sandbox that is starting or queued.
pub(crate) struct Admitted {
    pub(crate) sandbox: Sandbox,
    /// The pool's sandbox whose machine it has taken over.
    pub(crate) from_pool: Option<SandboxId>,
}

impl Admission {
    /// Writes a new sandbox, which lasts only if the transaction is committed. `None` if its id is taken.
    /// With `any_id`, a sandbox that gets a pooled machine takes that machine's id.
    pub(crate) async fn admit_new(
        &self,
        mut sandbox: Sandbox,
        options: &[Candidate],
        any_id: bool,
    ) -> Result<Option<(Admitted, Transaction<'_>)>> {
        let mut transaction = self.store.begin().await?;
        let from_pool =
            self.place(&mut transaction, &mut sandbox, Start::Create, options, true).await?;
        if let Some(machine) = sandbox.placement.machine.take_if(|_| any_id) {
            sandbox.id = machine;
        }
        // Its time as a draft was no stay in the queue.
        sandbox.history.clear();
        let is_new = transaction.insert(&sandbox).await?;
        Ok(is_new.then_some((Admitted { sandbox, from_pool }, transaction)))
    }

    /// Finds a stored sandbox a place for this `start`, if `prepare` agrees. Says whether it did.
    pub(crate) async fn admit_stored(
        &self,
        id: &SandboxId,
        start: Start,
        options: &[Candidate],
        prepare: impl FnOnce(&mut Sandbox) -> bool,
    ) -> Result<(Admitted, bool)> {
        let mut transaction = self.store.begin().await?;
        let before = transaction.lock(id).await?.ok_or_else(|| Error::not_found("sandbox", id))?;
        let mut sandbox = before.clone();
        if before.possible_start() != Some(start) || !prepare(&mut sandbox) {
            return Ok((Admitted { sandbox: before, from_pool: None }, false));
        }
        let is_arrival = before.phase.start().is_none();
        let from_pool =
            self.place(&mut transaction, &mut sandbox, start, options, is_arrival).await?;
        transaction.save(&before, &sandbox).await?;
        transaction.commit().await?;
        Ok((Admitted { sandbox, from_pool }, true))
    }

    /// Adds a sandbox to a pool. `None` if the pool is full, or there is no room or money. A pool never queues.
    pub(crate) async fn admit_to_pool(
        &self,
        class: &PoolSizeClass,
        places: u32,
    ) -> Result<Option<(Admitted, Candidate)>> {
        let mut transaction = self.store.begin().await?;
        let tallies = transaction.tallies().await?;
        let mut capacity = self.caps.capacity(&tallies);
        capacity.serve(&queue_groups(&tallies));
        if class.lacking(places, &tallies) == 0 || !capacity.has_room_on(&class.backend.name) {
            return Ok(None);
        }
        let mut sandbox = class.draft();
        let option =
            Candidate::new(class.backend.clone(), class.resources.clone(), "its pool is there");
        self.start_on(&mut sandbox, Start::Create, &option)?;
        // The sandbox's id stays with the record of its idle time. The machine's id goes to whoever takes it.
        sandbox.placement.machine = Some(SandboxId::random());
        sandbox.history.clear();
        match transaction.insert(&sandbox).await.map_err(Error::from) {
            Err(Error::OverBudget(_)) => return Ok(None),
            inserted => inserted?,
        };
        transaction.commit().await?;
        Ok(Some((Admitted { sandbox, from_pool: None }, option)))
    }

    /// Refuses a group that could never run all at once. It would hold its room until its timeout, for nothing.
    pub(crate) fn check_group_fits(
        &self,
        key: Option<&str>,
        options: &[Candidate],
        count: u32,
    ) -> Result<()> {
        let on_backends = options
            .iter()
            .try_fold(0u32, |sum, it| Some(sum.saturating_add(it.backend.max_sandboxes?)));
        match on_backends.into_iter().chain(self.caps.keys.max_sandboxes(key)).min() {
            Some(most) if most < count => {
                Err(Error::invalid("count", format_args!("`max_sandboxes` allows {most} at once")))
            }
            _ => Ok(()),
        }
    }

    /// Admits the sandbox to the first option with room, or else queues it. An arrival gets only the room
    /// that the queue has no use for. Returns the pool's sandbox whose machine it took, if any.
    async fn place(
        &self,
        transaction: &mut Transaction<'_>,
        sandbox: &mut Sandbox,
        start: Start,
        options: &[Candidate],
        is_arrival: bool,
    ) -> Result<Option<SandboxId>> {
        let owner = sandbox.owner.clone();
        let key = owner.as_deref();
        // A start that moves between backends is counted for its key already.
        let key_cap =
            self.caps.keys.max_sandboxes(key).filter(|_| sandbox.phase != Phase::Starting(start));
        // With no cap on the first option, the others are not reached.
        let is_capped = key_cap.is_some() || options[0].backend.max_sandboxes.is_some();
        let tallies = if is_capped { transaction.tallies().await? } else { Vec::new() };
        let (mut capacity, queue) = (self.caps.capacity(&tallies), queue_groups(&tallies));
        if is_arrival {
            capacity.serve(&queue);
        }

        let cause = if let Some(cap) = key_cap.filter(|_| !capacity.has_room_for(key)) {
            format!("its key is at its cap of {cap} sandboxes")
        } else {
            for option @ Candidate { backend, pool, .. } in options {
                if let Some(pool) = pool
                    && let Some(pooled) = transaction.lock_pooled(&pool.fingerprint).await?
                {
                    transaction.save(&pooled, &self.take_over(sandbox, option, &pooled)?).await?;
                    return Ok(Some(pooled.id));
                }
                if capacity.has_room_on(&backend.name) {
                    return self.start_on(sandbox, start, option).and(Ok(None));
                }
                let detail =
                    format!("it is at its cap of {} sandboxes", backend.max_sandboxes.unwrap_or(0));
                sandbox.placement.note(&backend.name, Verdict::Full, detail);
            }
            let names = Vec::from_iter(options.iter().map(|it| format!("`{}`", it.backend.name)));
            format!("there is no room on {}", names.join(" or "))
        };
        let most = self.caps.keys.max_queued(key);
        if is_arrival
            && queue.iter().filter(|it| it.key == key).map(|it| it.length).sum::<u32>() >= most
        {
            let message = format!("{cause}, and no more than {most} starts of one key may wait");
            return Err(Error::QueueFull(message));
        }
        let rate = options[0].backend.price.rate(&options[0].resources);
        self.apply(sandbox, Event::Enqueue { start, rate, cause }, now())?;
        if start == Start::Create {
            // A queued start is shown on its first choice, but has nothing there.
            self.assign(sandbox, &options[0]);
            sandbox.placement.node = None;
        }
        sandbox.placement.waits_for = options.iter().map(|it| it.backend.name.clone()).collect();
        Ok(None)
    }

    fn start_on(&self, sandbox: &mut Sandbox, start: Start, option: &Candidate) -> Result<()> {
        if start == Start::Create {
            self.assign(sandbox, option);
            // A sweep may be about to remove what an earlier try left under the sandbox's own id.
            sandbox.placement.machine = option.was_tried.then(SandboxId::random);
            sandbox.placement.note(&option.backend.name, Verdict::Chosen, &option.why);
        }
        let rate = option.backend.price.rate(&option.resources);
        self.apply(sandbox, Event::Admit { start, rate }, now())
    }

    /// Moves a pool's machine to `sandbox`. Returns the pool's sandbox, which has ended and keeps its own cost.
    fn take_over(
        &self,
        sandbox: &mut Sandbox,
        option: &Candidate,
        pooled: &Sandbox,
    ) -> Result<Sandbox> {
        // One instant for both records, so that no time is left unbilled between them.
        let (backend, mut ended, at) = (&option.backend, pooled.clone(), now());
        self.apply(&mut ended, Event::HandOver, at)?;
        self.assign(sandbox, option);
        let size = &pooled.spec.resources;
        let asked_disk =
            option.resources.disk.filter(|_| backend.capabilities.limits_disk_through_agent);
        let disk = size.disk.into_iter().chain(asked_disk).min();
        sandbox.spec.resources = Resources { disk, ..size.clone() };
        sandbox.placement.machine = ended.placement.machine.take();
        sandbox.placement.handle = ended.placement.handle.take();
        sandbox.placement.limitations.clone_from(&pooled.placement.limitations);
        sandbox.placement.note(&backend.name, Verdict::Pooled, "a pool had one running");
        let rate = backend.price.rate(size);
        self.apply(sandbox, Event::Admit { start: Start::Create, rate }, at)?;
        Ok(ended)
    }

    fn assign(&self, sandbox: &mut Sandbox, option: &Candidate) {
        sandbox.spec.resources = option.resources.clone();
        let placement = &mut sandbox.placement;
        placement.backend.clone_from(&option.backend.name);
        placement.node = self.backends.node_for(&option.backend);
        (placement.machine, placement.handle) = (None, None);
        placement.limitations.clear();
    }

    fn apply(&self, sandbox: &mut Sandbox, event: Event, at: Timestamp) -> Result<()> {
        let changed = lifecycle::apply(sandbox, event, at, self.limits);
        *sandbox = changed.ok_or_else(|| Error::wrong_state(sandbox))?.0;
        Ok(())
    }
}
