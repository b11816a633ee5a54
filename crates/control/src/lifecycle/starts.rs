//! Starting new sandboxes. The record is committed first, so that no machine exists without one.

use std::sync::Arc;

use derive_new::new;
use futures::future::{join_all, try_join_all};
use sandgate_model::Sandbox;

use super::{attempt::NewMachine, launcher::Launcher, records::Records, stops::Stops};
use crate::{
    Error, Result,
    auth::Caller,
    now,
    scheduler::{Admission, Kept, Plan, Planner, Quotas, StartRequest, not_resting},
    tasks::Tasks,
};

/// The most sandboxes that one call starts.
const MAX_GROUP: u32 = 256;
const KEY_REUSED: &str = "the idempotency key was used for a different start";

#[derive(new)]
#[new(visibility = "pub(crate)")]
pub struct Starts {
    planner: Arc<Planner>,
    admission: Arc<Admission>,
    quotas: Arc<Quotas>,
    launcher: Arc<Launcher>,
    records: Arc<Records>,
    stops: Arc<Stops>,
    tasks: Tasks,
}

impl Starts {
    /// Returns as soon as the start is on record. [`Records::running`] waits for its outcome.
    pub async fn start(
        self: &Arc<Self>,
        caller: &Caller,
        request: StartRequest,
    ) -> Result<Sandbox> {
        let Plan { sandbox: draft, launch, snapshot, env, candidates } =
            self.planner.plan(caller, &request).await?;
        if draft.keep_stopped_for.is_some() {
            // A stop cannot be refused, so this is the time to check.
            self.quotas.claim(caller.key(), Kept::Paused).await?;
        }
        let (any_id, caller) =
            (request.id.is_none() && request.idempotency_key.is_none(), caller.clone());
        let start = |this: Arc<Self>| async move {
            let options = not_resting(&candidates);
            let admitted = match this.admission.admit_new(draft.clone(), &options, any_id).await {
                Ok(Some((admitted, transaction))) => {
                    transaction.commit().await.and(Ok(admitted))?
                }
                Ok(None) => {
                    let taken = Error::Conflict(format!("the sandbox id {} is taken", draft.id));
                    return this.earlier_start(&caller, &draft, taken).await;
                }
                Err(full @ Error::QueueFull(_)) => {
                    return this.earlier_start(&caller, &draft, full).await;
                }
                Err(error) => return Err(error),
            };
            let sandbox = admitted.sandbox.clone();
            let chosen = options.iter().find(|it| it.backend.name == sandbox.placement.backend);
            if let Some(pool) = chosen.and_then(|it| it.pool.as_ref()) {
                pool.note_demand();
            }
            let machine =
                NewMachine { launch, snapshot, env: Some(env), entrypoint: request.entrypoint };
            this.launcher.launch(admitted, candidates, Some(machine));
            Ok(sandbox)
        };
        self.tasks.detach(self, start).await
    }

    /// The record that [`Self::start`] would write right now, or its refusal. Changes nothing.
    pub async fn dry_run(&self, caller: &Caller, request: StartRequest) -> Result<Sandbox> {
        let request = StartRequest { id: None, idempotency_key: None, ..request };
        let Plan { sandbox, candidates, .. } = self.planner.plan(caller, &request).await?;
        let uncommitted =
            self.admission.admit_new(sandbox.clone(), &not_resting(&candidates), false).await?;
        Ok(uncommitted.map_or(sandbox, |(admitted, _)| admitted.sandbox))
    }

    /// Starts `count` sandboxes and waits until all of them run. If one fails, the others are stopped.
    pub async fn start_group(
        self: &Arc<Self>,
        caller: &Caller,
        request: StartRequest,
        count: u32,
    ) -> Result<Vec<Sandbox>> {
        check_group_size(count)?;
        let candidates = self.planner.plan(caller, &request).await?.candidates;
        // A fork's original holds a place too, unless it is paused.
        let at_once = match &request.copy_of {
            Some(original) => count + u32::from(self.records.load(original).await?.is_active()),
            None => count,
        };
        self.admission.check_group_fits(caller.key(), &candidates, at_once)?;
        let caller = caller.clone();
        let start_all = |this: Arc<Self>| async move {
            let start = |index| {
                let idempotency_key =
                    request.idempotency_key.as_ref().map(|key| format!("{key}\n{index}"));
                this.start(&caller, StartRequest { id: None, idempotency_key, ..request.clone() })
            };
            let began = now();
            let outcomes = join_all((0..count).map(start)).await;
            let found = Vec::from_iter(outcomes.iter().flatten().cloned());
            let all_running = async {
                outcomes.into_iter().try_for_each(|outcome| outcome.map(drop))?;
                try_join_all(found.iter().map(|it| this.records.running(&caller, &it.id))).await
            };
            let started = all_running.await;
            if started.is_err() {
                // A repeat finds the first call's sandboxes, which may be in use by now.
                let new = found.iter().filter(|it| it.created_at >= began);
                join_all(new.map(|it| this.stops.stop(&caller, &it.id))).await;
            }
            started
        };
        self.tasks.detach(self, start_all).await
    }

    /// For a start that was not written: the sandbox of an earlier copy of this request, or else `refusal`.
    async fn earlier_start(
        &self,
        caller: &Caller,
        wanted: &Sandbox,
        refusal: Error,
    ) -> Result<Sandbox> {
        match self.records.get(caller, &wanted.id).await {
            Ok(_) if wanted.request_digest.is_none() => Err(refusal),
            Ok(earlier) if earlier.request_digest == wanted.request_digest => Ok(earlier),
            Ok(_) => Err(Error::Conflict(KEY_REUSED.into())),
            Err(Error::NotFound { .. }) => Err(refusal),
            Err(error) => Err(error),
        }
    }
}

pub(crate) fn check_group_size(count: u32) -> Result<()> {
    let valid = (1..=MAX_GROUP).contains(&count).then_some(());
    valid.ok_or_else(|| Error::invalid("count", format_args!("expected 1 to {MAX_GROUP}")))
}
