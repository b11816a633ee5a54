//! The transaction that lets a sandbox start: it finds room or queues it, and the store checks its budgets.
//!
//! Counting takes the one lock that all replicas share, so it is done only for a start that has a cap.

use sandgate_model::{EndReason, MachineState, Sandbox, SandboxId, State, Verdict};
use sandgate_store::{Tally, Transaction};

use crate::{Control, Error, Result, now, room::lines, routing::Candidate, upkeep::LEASE};

/// A sandbox that is starting or queued.
pub(crate) struct Admitted {
    pub(crate) sandbox: Sandbox,
    /// The pool's sandbox whose machine it has taken over.
    pub(crate) heir_of: Option<SandboxId>,
}

impl Control {
    /// Writes a new sandbox. `None` if its id is taken. If `any_id` will do, it takes a pooled machine's.
    pub(crate) async fn admit_new(
        &self,
        mut sandbox: Sandbox,
        options: &[Candidate],
        any_id: bool,
    ) -> Result<Option<Admitted>> {
        let mut transaction = self.store.begin().await?;
        let heir_of = self.seat(&mut transaction, &mut sandbox, options, true).await?;
        if let Some(machine) = sandbox.placement.machine.take_if(|_| any_id) {
            sandbox.id = machine;
        }
        // It was never anything before.
        sandbox.history.clear();
        if !transaction.insert(&sandbox).await? {
            return Ok(None);
        }
        transaction.commit().await?;
        Ok(Some(Admitted { sandbox, heir_of }))
    }

    /// What [`Control::admit_new`] would make of it, in a transaction that is never committed.
    pub(crate) async fn admit_on_trial(
        &self,
        mut sandbox: Sandbox,
        options: &[Candidate],
    ) -> Result<Sandbox> {
        let mut transaction = self.store.begin().await?;
        self.seat(&mut transaction, &mut sandbox, options, true).await?;
        transaction.insert(&sandbox).await?;
        Ok(sandbox)
    }

    /// Finds a stored sandbox a place, if `prepare` says that it still wants one. Says whether it did.
    pub(crate) async fn admit_stored(
        &self,
        id: &SandboxId,
        options: &[Candidate],
        prepare: impl FnOnce(&mut Sandbox) -> bool,
    ) -> Result<(Admitted, bool)> {
        let mut transaction = self.store.begin().await?;
        let before = transaction.lock(id).await?.ok_or_else(|| Error::not_found("sandbox", id))?;
        let mut sandbox = before.clone();
        if !prepare(&mut sandbox) {
            return Ok((Admitted { sandbox: before, heir_of: None }, false));
        }
        let arriving = !before.state.is_pending();
        let heir_of = self.seat(&mut transaction, &mut sandbox, options, arriving).await?;
        transaction.save(&before, &sandbox).await?;
        transaction.commit().await?;
        Ok((Admitted { sandbox, heir_of }, true))
    }

    /// Makes it `starting` on the first option with room, or else `queued`. One that is `arriving`
    /// gets only the room that the queue has no use for.
    async fn seat(
        &self,
        transaction: &mut Transaction<'_>,
        sandbox: &mut Sandbox,
        options: &[Candidate],
        arriving: bool,
    ) -> Result<Option<SandboxId>> {
        let owner = sandbox.owner.clone();
        let key = owner.as_deref();
        // One that moves between backends is counted for its key already.
        let key_cap = self
            .key_limits
            .max_sandboxes(key)
            .filter(|_| arriving || sandbox.state == State::Queued);
        // With no cap on the first option, the others are not reached.
        let capped = key_cap.is_some() || options[0].site.max_sandboxes.is_some();
        let tallies = if capped { transaction.tallies().await? } else { Vec::new() };
        let mut room = self.room(&tallies);
        if arriving {
            room.serve(&lines(&tallies));
        }

        let cause = if let Some(cap) = key_cap.filter(|_| !room.for_key(key)) {
            format!("its key is at its cap of {cap} sandboxes")
        } else {
            for option in options {
                if let Some(pool) = &option.pool
                    && let Some(pooled) = transaction.lock_pooled(&pool.fingerprint).await?
                {
                    self.take_over(transaction, sandbox, option, &pooled).await?;
                    return Ok(Some(pooled.id));
                }
                if room.on_backend(&option.site.name) {
                    self.start_on(sandbox, option);
                    return Ok(None);
                }
                let cap = option.site.max_sandboxes.unwrap_or_default();
                let detail = format!("it is at its cap of {cap} sandboxes");
                sandbox.placement.note(&option.site.name, Verdict::Full, detail);
            }
            let names =
                Vec::from_iter(options.iter().map(|option| format!("`{}`", option.site.name)));
            format!("there is no room on {}", names.join(" or "))
        };
        if arriving {
            self.check_queue_length(key, &tallies, &cause)?;
        }
        self.enqueue(sandbox, options, &cause);
        Ok(None)
    }

    pub(crate) fn start_on(&self, sandbox: &mut Sandbox, option: &Candidate) {
        sandbox.admit(option.rate, now());
        sandbox.check_at = Some(now() + LEASE);
        if sandbox.started_at.is_none() {
            self.assign(sandbox, option);
            let placement = &mut sandbox.placement;
            // A sweep may be about to remove what an earlier try left under the same name.
            placement.machine = placement.may_have_tried(&option.site.name).then(SandboxId::random);
            placement.note(&option.site.name, Verdict::Chosen, &option.why);
        }
    }

    /// The pool's sandbox ends and keeps its own cost; its machine changes hands.
    async fn take_over(
        &self,
        transaction: &mut Transaction<'_>,
        sandbox: &mut Sandbox,
        option: &Candidate,
        pooled: &Sandbox,
    ) -> Result<()> {
        let (at, mut ended) = (now(), pooled.clone());
        ended.end(EndReason::Requested, Some("a start took its machine".into()), at);
        (ended.machine, ended.check_at) = (MachineState::Removed, None);
        sandbox.admit(option.site.price.rate(&pooled.spec.resources), at);
        sandbox.check_at = Some(at + LEASE);
        self.assign(sandbox, option);
        sandbox.spec.resources = pooled.spec.resources.clone();
        if option.site.capabilities.limits_disk_through_agent {
            let limits = [pooled.spec.resources.disk, option.resources.disk];
            sandbox.spec.resources.disk = limits.into_iter().flatten().min();
        }
        sandbox.placement.machine = ended.placement.machine.take();
        sandbox.placement.handle = ended.placement.handle.take();
        sandbox.placement.limitations.clone_from(&pooled.placement.limitations);
        sandbox.placement.note(&option.site.name, Verdict::Pooled, "a pool had one running");
        Ok(transaction.save(pooled, &ended).await?)
    }

    fn enqueue(&self, sandbox: &mut Sandbox, options: &[Candidate], cause: &str) {
        if sandbox.state != State::Queued {
            sandbox.enter(State::Queued, now());
        }
        // A queued start is shown on its first choice, but has nothing there.
        sandbox.meter.rate = options[0].rate;
        if sandbox.started_at.is_none() {
            self.assign(sandbox, &options[0]);
            (sandbox.machine, sandbox.placement.node) = (MachineState::Removed, None);
        } else {
            sandbox.machine = MachineState::Present;
        }
        sandbox.placement.waits_for =
            options.iter().map(|option| option.site.name.clone()).collect();
        (sandbox.detail, sandbox.check_at) = (Some(cause.to_owned()), Some(now() + LEASE));
    }

    fn assign(&self, sandbox: &mut Sandbox, option: &Candidate) {
        sandbox.spec.resources = option.resources.clone();
        let placement = &mut sandbox.placement;
        placement.backend.clone_from(&option.site.name);
        placement.node = option.site.capabilities.bound_to_node.then(|| self.node.clone());
        (placement.machine, placement.handle) = (None, None);
        placement.limitations.clear();
    }

    fn check_queue_length(&self, key: Option<&str>, tallies: &[Tally], cause: &str) -> Result<()> {
        let most = self.key_limits.max_queued(key);
        let queued: u32 =
            lines(tallies).iter().filter(|line| line.key == key).map(|line| line.length).sum();
        if queued < most {
            return Ok(());
        }
        Err(Error::QueueFull(format!(
            "{cause}, and no more than {most} starts of one key may wait"
        )))
    }
}
