//! From a request to a row that says `queued` or `starting`.
//!
//! The row is written first, so that no machine exists without one. [`crate::boot`] does the rest.

use std::sync::Arc;

use futures::future::join_all;
use sandgate_backends::{Launch, Source};
use sandgate_model::{Placement, Sandbox, Verdict};

use crate::{
    Caller, Control, Error, Origin, Result, StartRequest,
    journey::{Work, awake},
    now,
    quotas::Kept,
    routing::Candidate,
};

/// The most sandboxes that one call starts.
const MAX_GROUP: u32 = 256;

struct Plan {
    sandbox: Sandbox,
    launch: Launch,
    candidates: Vec<Candidate>,
    /// The candidates that are not resting.
    options: Vec<Candidate>,
}

impl Control {
    /// Returns as soon as the start is on record. [`Control::running`] waits for its outcome.
    pub async fn start(
        self: &Arc<Self>,
        caller: &Caller,
        request: StartRequest,
    ) -> Result<Sandbox> {
        let Plan { sandbox, launch, candidates, options } = self.plan(caller, &request).await?;
        if sandbox.keep_stopped_for.is_some() {
            // A stop cannot be refused, so this is the time to check.
            self.claim(caller.key(), Kept::Paused).await?;
        }
        let any_id = request.id.is_none() && request.idempotency_key.is_none();
        let env = self.settings.env.clone().into_iter().chain(request.env).collect();
        let caller = caller.clone();
        self.detached(|control| async move {
            let admitted = match control.admit_new(sandbox.clone(), &options, any_id).await {
                Ok(Some(admitted)) => admitted,
                Ok(None) => {
                    let taken = Error::Conflict(format!("the sandbox id {} is taken", sandbox.id));
                    return control.earlier_start(&caller, &sandbox, taken).await;
                }
                Err(full @ Error::QueueFull(_)) => {
                    return control.earlier_start(&caller, &sandbox, full).await;
                }
                Err(error) => return Err(error),
            };
            let sandbox = admitted.sandbox.clone();
            let chosen = options.iter().find(|it| it.site.name == sandbox.placement.backend);
            if let Some(pool) = chosen.and_then(|it| it.pool.as_ref()) {
                pool.note_demand();
            }
            let work = Work::Create { launch: launch.into(), env };
            control.boot_in_background(admitted, candidates, work);
            Ok(sandbox)
        })
        .await
    }

    /// The sandbox as [`Control::start`] would put it on record right now, or its refusal. Changes nothing.
    pub async fn dry_run(&self, caller: &Caller, request: StartRequest) -> Result<Sandbox> {
        let request = StartRequest { id: None, idempotency_key: None, ..request };
        let Plan { sandbox, options, .. } = self.plan(caller, &request).await?;
        self.admit_on_trial(sandbox, &options).await
    }

    /// Starts `count` alike and waits until they all run. If one fails, none that this call made is left.
    pub async fn start_group(
        self: &Arc<Self>,
        caller: &Caller,
        request: StartRequest,
        count: u32,
    ) -> Result<Vec<Sandbox>> {
        check_group_size(count)?;
        self.check_group_fits(caller, &request, count).await?;
        let caller = caller.clone();
        self.detached(|control| async move {
            let start = |index| {
                let idempotency_key =
                    request.idempotency_key.as_ref().map(|key| format!("{key}\n{index}"));
                control
                    .start(&caller, StartRequest { id: None, idempotency_key, ..request.clone() })
            };
            let began = now();
            let outcomes = join_all((0..count).map(start)).await;
            // A repeat finds the first call's sandboxes, which may be at work by now.
            let new = outcomes.iter().flatten().filter(|sandbox| sandbox.created_at >= began);
            let new = Vec::from_iter(new.map(|sandbox| sandbox.id.clone()));
            let ids = Vec::from_iter(outcomes.iter().flatten().map(|sandbox| sandbox.id.clone()));
            let all_running = async {
                outcomes.into_iter().try_for_each(|outcome| outcome.map(drop))?;
                futures::future::try_join_all(ids.iter().map(|id| control.running(&caller, id)))
                    .await
            };
            let started = all_running.await;
            if started.is_err() {
                join_all(new.iter().map(|id| control.stop(&caller, id))).await;
            }
            started
        })
        .await
    }

    /// A group that could never run all at once would hold its room until its timeout, for nothing.
    async fn check_group_fits(
        &self,
        caller: &Caller,
        request: &StartRequest,
        count: u32,
    ) -> Result<()> {
        let candidates = self.plan(caller, request).await?.candidates;
        let original = request.copy_of.as_ref().and_then(|id| self.links.get(id));
        let count = count + u32::from(original.is_some());
        let on_backends = candidates
            .iter()
            .try_fold(0u32, |sum, it| Some(sum.saturating_add(it.site.max_sandboxes?)));
        match on_backends.into_iter().chain(self.key_limits.max_sandboxes(caller.key())).min() {
            Some(most) if most < count => {
                Err(Error::invalid("count", format_args!("`max_sandboxes` allows {most} at once")))
            }
            _ => Ok(()),
        }
    }

    async fn plan(&self, caller: &Caller, request: &StartRequest) -> Result<Plan> {
        request.check()?;
        let mut pinned = request.backend.clone();
        let (source, image, inherited) = match &request.origin {
            Origin::Image(image) => {
                let named = image.reference.trim().to_owned();
                (Source::Image(self.images.resolve(caller.vouch_for(image.clone()))), named, None)
            }
            Origin::Snapshot(id) => {
                let snapshot = self.find_snapshot(caller, id).await?;
                let holder = &self.holder(&snapshot.backend, snapshot.node.as_deref())?.name;
                if pinned.get_or_insert_with(|| holder.clone()) != holder {
                    return Err(Error::invalid(
                        "backend",
                        format!("the snapshot is on `{holder}`"),
                    ));
                }
                (Source::Snapshot(snapshot.handle), snapshot.image, Some(snapshot.spec))
            }
        };
        let launch = Launch {
            sandbox: request.sandbox_id(caller),
            owner: caller.key().map(String::from),
            source,
            spec: request.spec(inherited.as_ref(), &self.settings)?,
            startup_timeout: request.startup_timeout.unwrap_or(self.settings.startup_timeout_s.0),
        };
        let mut placement = Placement::default();
        let candidates =
            self.candidates(request, pinned.as_deref(), &image, &launch, &mut placement).await?;
        let options = awake(&candidates);
        for resting in candidates.iter().filter(|_| options.len() < candidates.len()) {
            if let Some(cause) = resting.site.resting() {
                placement.note(&resting.site.name, Verdict::Resting, cause);
            }
        }
        let sandbox = Sandbox {
            tags: request.tags.clone(),
            image: request.image_name.clone().unwrap_or(image),
            terms: request.terms.clone(),
            keep_stopped_for: request
                .keep_stopped_for
                .map(|time| time.min(self.settings.retention_s.0)),
            request_digest: request.digest(),
            ..draft(&launch, placement, &options[0])
        };
        Ok(Plan { sandbox, launch, candidates, options })
    }

    /// For a start that was not written: the first copy of this very request if there is one, or else `refusal`.
    async fn earlier_start(
        &self,
        caller: &Caller,
        wanted: &Sandbox,
        refusal: Error,
    ) -> Result<Sandbox> {
        let earlier = self.store.sandbox(&wanted.id).await?;
        match earlier
            .filter(|it| wanted.request_digest.is_some() && caller.sees(it.owner.as_deref()))
        {
            None => Err(refusal),
            Some(earlier) if earlier.request_digest == wanted.request_digest => Ok(earlier),
            Some(_) => {
                Err(Error::Conflict("the idempotency key was used for a different start".into()))
            }
        }
    }
}

/// A sandbox that has not been admitted, and so costs nothing yet.
pub(crate) fn draft(launch: &Launch, placement: Placement, first_choice: &Candidate) -> Sandbox {
    let (id, spec) = (launch.sandbox.clone(), launch.spec.clone());
    let mut sandbox = Sandbox::new(id, spec, placement, first_choice.rate, now());
    (sandbox.owner, sandbox.meter.since) = (launch.owner.clone(), None);
    sandbox
}

pub(crate) fn check_group_size(count: u32) -> Result<()> {
    let valid = (1..=MAX_GROUP).contains(&count).then_some(());
    valid.ok_or_else(|| Error::invalid("count", format_args!("expected 1 to {MAX_GROUP}")))
}
