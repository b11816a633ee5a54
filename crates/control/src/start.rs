//! From a request to a running sandbox.
//!
//! The row is written first, so that no machine exists without one. The rest runs in a task of its
//! own, which holds a lease on the row: if this gateway dies, another finds the lease lapsed.

use std::{sync::Arc, time::Duration};

use backon::{ExponentialBuilder, Retryable};
use futures::future::join_all;
use sandgate_backends::{BackendError, Created, ErrorKind, Launch, Progress, Source};
use sandgate_link::{
    Link,
    calls::{Configure, Env},
};
use sandgate_model::{EndReason, MachineState, Placement, Sandbox, SandboxId, State};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use crate::{
    Caller, Control, Error, Origin, Result, Site, StartRequest, links, now,
    site::machine_of,
    upkeep::{LEASE, next_check},
};

/// The most sandboxes that one call starts.
const MAX_GROUP: u32 = 256;

/// A start in progress on this replica.
#[derive(Clone)]
pub(crate) struct Pending {
    pub(crate) progress: watch::Receiver<String>,
    pub(crate) cancel: CancellationToken,
    pub(crate) done: CancellationToken,
}

/// How a machine comes to run.
pub(crate) enum Boot {
    Create { launch: Box<Launch>, env: Env },
    Resume,
}

impl Control {
    /// Returns as soon as the start is on record. [`Control::running`] waits for its outcome.
    pub async fn start(
        self: &Arc<Self>,
        caller: &Caller,
        request: StartRequest,
    ) -> Result<Sandbox> {
        let (sandbox, launch) = self.plan(caller, &request).await?;
        let env = self.settings.env.clone().into_iter().chain(request.env).collect();
        let caller = caller.clone();
        self.detached(|control| async move {
            if !control.store.insert_sandbox(&sandbox).await? {
                return control.earlier_start(&caller, &sandbox).await;
            }
            control
                .boot_in_background(sandbox.clone(), Boot::Create { launch: launch.into(), env });
            Ok(sandbox)
        })
        .await
    }

    /// Starts `count` alike and waits until they all run. If one fails, none is left.
    pub async fn start_group(
        self: &Arc<Self>,
        caller: &Caller,
        request: StartRequest,
        count: u32,
    ) -> Result<Vec<Sandbox>> {
        check_group_size(count)?;
        let caller = caller.clone();
        self.detached(|control| async move {
            let start = async |index| {
                let idempotency_key =
                    request.idempotency_key.as_ref().map(|key| format!("{key}\n{index}"));
                let request = StartRequest { id: None, idempotency_key, ..request.clone() };
                control.running(&caller, &control.start(&caller, request).await?.id).await
            };
            let outcomes = join_all((0..count).map(start)).await;
            if outcomes.iter().any(Result::is_err) {
                let started = outcomes.iter().flatten();
                join_all(started.map(|sandbox| control.stop(&caller, &sandbox.id))).await;
            }
            outcomes.into_iter().collect()
        })
        .await
    }

    async fn plan(&self, caller: &Caller, request: &StartRequest) -> Result<(Sandbox, Launch)> {
        request.check()?;
        let mut pinned = request.backend.clone();
        let (source, image, inherited) = match &request.origin {
            Origin::Image(image) => {
                let named = image.reference.trim().to_owned();
                (Source::Image(self.images.resolve(image.clone())), named, None)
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
        let (site, resources) = self.place(pinned.as_deref(), &launch)?;
        let placement = Placement {
            backend: site.name.clone(),
            node: site.capabilities.bound_to_node.then(|| self.node.clone()),
            ..Placement::default()
        };
        let rate = site.price.rate(&resources);
        let spec = sandgate_model::Spec { resources, ..launch.spec.clone() };
        let keep = request.keep_stopped_for.filter(|_| site.capabilities.halt.is_some());
        let sandbox = Sandbox {
            owner: launch.owner.clone(),
            tags: request.tags.clone(),
            image: request.image_name.clone().unwrap_or(image),
            terms: request.terms.clone(),
            keep_stopped_for: keep.map(|time| time.min(self.settings.retention_s.0)),
            request_digest: request.digest(),
            check_at: Some(now() + LEASE),
            ..Sandbox::new(launch.sandbox.clone(), spec, placement, rate, now())
        };
        Ok((sandbox, launch))
    }

    /// The id is taken: by a first copy of this very request, or else by something that is in the way.
    async fn earlier_start(&self, caller: &Caller, wanted: &Sandbox) -> Result<Sandbox> {
        let taken = || Error::Conflict(format!("the sandbox id {} is taken", wanted.id));
        let earlier = self.load(&wanted.id).await?;
        if wanted.request_digest.is_none() || !caller.sees(earlier.owner.as_deref()) {
            Err(taken())
        } else if earlier.request_digest == wanted.request_digest {
            Ok(earlier)
        } else {
            Err(Error::Conflict("the idempotency key was used for a different start".into()))
        }
    }

    /// Takes a sandbox whose row says `starting` on to `running`, or back.
    pub(crate) fn boot_in_background(self: &Arc<Self>, sandbox: Sandbox, boot: Boot) {
        let (progress, watching) = watch::channel(String::new());
        let pending =
            Pending { progress: watching, cancel: Default::default(), done: Default::default() };
        self.starts.lock().insert(sandbox.id.clone(), pending.clone());
        let control = self.clone();
        let task = async move {
            let id = sandbox.id.clone();
            let _wakes_waiters = pending.done.drop_guard();
            if let Err(error) = control.boot(sandbox, boot, &progress, &pending.cancel).await {
                tracing::warn!(sandbox = %id, ?error, "the end of a start could not be recorded");
            }
            control.starts.lock().remove(&id);
        };
        self.tasks.spawn(task.in_current_span());
    }

    async fn boot(
        self: &Arc<Self>,
        mut sandbox: Sandbox,
        boot: Boot,
        progress: &Progress,
        cancel: &CancellationToken,
    ) -> Result<()> {
        let site = self.site_of(&sandbox)?;
        let id = sandbox.id.clone();
        let (kind, limit) = match &boot {
            Boot::Create { launch, .. } => ("start", launch.startup_timeout),
            Boot::Resume => ("resume", self.settings.startup_timeout_s.0),
        };
        let mut timer = self.recorder.timer(&sandbox, kind);
        let linked = tokio::select! {
            linked = self.bring_up(site, &mut sandbox, boot, progress) => linked,
            () = cancel.cancelled() => Err("it was stopped".to_owned()),
            () = self.hold_lease(&id) => Err("it was stopped".to_owned()),
            () = tokio::time::sleep(limit) => Err(timed_out(limit, &progress.borrow())),
        };

        let record = |stored: &mut Sandbox| {
            stored.placement = sandbox.placement.clone();
            if stored.state.has_ended() {
                // Whoever stopped it may have removed the machine before all of it existed.
                (stored.machine, stored.check_at) = (MachineState::Present, Some(now() + LEASE));
            } else if stored.state == State::Starting && linked.is_ok() {
                stored.enter(State::Running, now());
                stored.check_at = Some(next_check(stored, Duration::ZERO));
            }
        };
        let stored = self.update_persistently(&id, record).await?;
        match (stored.state, linked) {
            (State::Running, Ok(link)) => {
                timer.succeed();
                tracing::info!(sandbox = %id, backend = site.name, image = stored.image, "running");
                self.links.insert(stored, site.clone(), Some(link));
                Ok(())
            }
            (State::Starting, Err(cause)) => {
                timer.fail("start_failed");
                self.give_up_start(&stored, cause).await
            }
            _ => self.release(stored).await.map(drop),
        }
    }

    async fn bring_up(
        &self,
        site: &Site,
        sandbox: &mut Sandbox,
        boot: Boot,
        progress: &Progress,
    ) -> std::result::Result<Link, String> {
        let lifetime_left = sandbox.lifetime_left(now());
        let env = match boot {
            Boot::Create { launch, env } => {
                let Created { handle, limitations } =
                    retrying(progress, || site.backend.create(&launch, progress)).await?;
                (sandbox.placement.handle, sandbox.placement.limitations) = (handle, limitations);
                env
            }
            Boot::Resume => {
                let machine = machine_of(sandbox);
                retrying(progress, || site.backend.resume(&machine, lifetime_left, progress))
                    .await?;
                Env::new()
            }
        };
        let configure = Configure {
            env,
            idle_timeout: sandbox.spec.idle_timeout,
            lifetime_left,
            grace: self.settings.grace_s.0,
        };
        let machine = machine_of(sandbox);
        retrying(progress, || async {
            let link = links::dial(site, &machine).await?;
            link.call(&configure).await.map_err(BackendError::retryable)?;
            Ok(link)
        })
        .await
    }

    /// Returns once another replica has ended the start.
    async fn hold_lease(&self, id: &SandboxId) {
        let renew = |sandbox: &mut Sandbox| {
            if sandbox.state == State::Starting {
                sandbox.check_at = Some(now() + LEASE);
            }
        };
        loop {
            tokio::time::sleep(LEASE / 4).await;
            if self.update(id, renew).await.is_ok_and(|stored| stored.state != State::Starting) {
                return;
            }
        }
    }

    /// A first start fails for good. A resume or restart goes back to where it was, since files are at stake.
    pub(crate) async fn give_up_start(
        self: &Arc<Self>,
        sandbox: &Sandbox,
        cause: String,
    ) -> Result<()> {
        tracing::warn!(sandbox = %sandbox.id, cause, "did not start");
        let reason = match sandbox.history.last().map(|transition| transition.from) {
            Some(State::Paused) => return self.pause_again(sandbox, cause).await,
            Some(State::Stopped) => EndReason::Requested,
            _ => EndReason::StartFailed,
        };
        self.end(&sandbox.id, reason, Some(cause), now()).await.map(drop)
    }
}

pub(crate) fn check_group_size(count: u32) -> Result<()> {
    let valid = (1..=MAX_GROUP).contains(&count).then_some(());
    valid.ok_or_else(|| Error::invalid("count", format_args!("expected 1 to {MAX_GROUP}")))
}

/// A lack of room is waited out until the start's timeout; other passing faults get a few more tries.
async fn retrying<T, F>(
    progress: &Progress,
    attempt: impl FnMut() -> F,
) -> std::result::Result<T, String>
where
    F: Future<Output = std::result::Result<T, BackendError>>,
{
    let mut faults = 0;
    let backoff = ExponentialBuilder::new()
        .with_min_delay(Duration::from_millis(100))
        .with_max_delay(Duration::from_secs(3))
        .without_max_times()
        .with_jitter();
    attempt
        .retry(backoff)
        .when(|error| match error.kind {
            ErrorKind::Permanent => false,
            ErrorKind::NoCapacity => true,
            ErrorKind::Retryable | ErrorKind::Undetermined => {
                faults += 1;
                faults <= 4
            }
        })
        .notify(|error, _| drop(progress.send_replace(error.to_string())))
        .await
        .map_err(|error| error.message)
}

fn timed_out(limit: Duration, last_progress: &str) -> String {
    let late = format!("not ready within its start-up timeout of {} s", limit.as_secs_f64());
    if last_progress.is_empty() { late } else { format!("{late}; last seen: {last_progress}") }
}
