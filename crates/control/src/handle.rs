//! Calls to a running sandbox's agent. No database is on this path while the link holds.

use std::{
    io,
    sync::{Arc, Weak},
    time::Duration,
};

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use sandgate_link::{
    LinkError, Payload,
    calls::{Activity, Call, Measure, Once, Statistics, Status},
    wire::MessageMemory,
};
use sandgate_model::{Sandbox, SandboxId, State};
use tokio::time::Instant;

use crate::{
    Caller, Control, Error, Result, Settings,
    links::Live,
    lookup::check_owner,
    metering::{Timer, waited_for_sandbox},
    retry::Tries,
};

/// The right to use one sandbox, which was running when this was made.
#[derive(Clone)]
pub struct Handle {
    pub(crate) control: Arc<Control>,
    pub(crate) live: Arc<Live>,
    reply_memory: Option<Weak<dyn MessageMemory>>,
}

/// What to do with a call whose link broke before the reply came.
pub(crate) enum Resend<C> {
    /// Report that its outcome is unknown.
    Never,
    /// It does no harm twice.
    Freely,
    /// It carries an id, by which the same agent knows it again.
    WithId(fn(&mut C) -> &mut Once),
}

/// Bytes that follow a call.
pub enum Upload {
    None,
    Whole(Bytes),
    /// Cannot be sent twice.
    Stream(Payload),
}

impl Control {
    /// As [`Control::settled`], but it runs only if its agent has just answered. This counts as use.
    pub async fn confirmed(
        self: &Arc<Self>,
        caller: &Caller,
        id: &SandboxId,
        patience: Duration,
    ) -> Result<Sandbox> {
        let sandbox = self.settled(caller, id, Some(patience)).await?;
        if sandbox.state != State::Running {
            return Ok(sandbox);
        }
        match async { self.handle(caller, id).await?.touch().await }.await {
            Err(Error::WrongState { .. }) => self.get(caller, id).await,
            touch => touch.and(Ok(sandbox)),
        }
    }

    /// Waits for a sandbox that is starting.
    pub async fn handle(self: &Arc<Self>, caller: &Caller, id: &SandboxId) -> Result<Handle> {
        let live = match self.links.get(id) {
            Some(live) => live,
            None => self.live(self.running(caller, id).await?)?,
        };
        check_owner(caller, &live.sandbox)?;
        if live.sandbox.placement.pool.is_some() {
            return Err(Error::Conflict(format!("sandbox {id} is a pool's, and must stay unused")));
        }
        Ok(Handle::new(self, live))
    }
}

impl Handle {
    pub(crate) fn new(control: &Arc<Control>, live: Arc<Live>) -> Self {
        Self { control: control.clone(), live, reply_memory: None }
    }

    /// Counts the agent's replies against `memory`, for as long as that exists.
    pub fn with_reply_memory(self, memory: Weak<dyn MessageMemory>) -> Self {
        Self { reply_memory: Some(memory), ..self }
    }

    /// As it was when this replica first linked to it.
    pub fn sandbox(&self) -> &Sandbox {
        &self.live.sandbox
    }

    pub(crate) fn settings(&self) -> &Settings {
        &self.control.settings
    }

    /// Counts as a call, which restarts the idle clock.
    pub async fn touch(&self) -> Result<Activity> {
        self.call("status", Status { touch: true }, Resend::Freely).await
    }

    /// A report, which leaves the idle clock running.
    pub async fn statistics(&self) -> Result<Statistics> {
        self.call("statistics", Measure, Resend::Freely).await
    }

    /// Makes a call, and records it under `operation`.
    pub(crate) async fn call<C: Call>(
        &self,
        operation: &'static str,
        call: C,
        resend: Resend<C>,
    ) -> Result<C::Reply> {
        self.upload(operation, call, resend, Upload::None).await
    }

    /// As [`Handle::call`], with bytes that go in.
    pub(crate) async fn upload<C: Call>(
        &self,
        operation: &'static str,
        call: C,
        resend: Resend<C>,
        upload: Upload,
    ) -> Result<C::Reply> {
        let timer = self.timer(operation);
        let sent = self.send(call, resend, counted(upload, &timer)).await;
        timer.finish(sent).map(|(reply, _)| reply)
    }

    /// As [`Handle::upload`], with bytes that come out too. The record covers all of the transfer.
    pub(crate) async fn exchange<C: Call>(
        &self,
        operation: &'static str,
        call: C,
        resend: Resend<C>,
        upload: Upload,
    ) -> Result<(C::Reply, Payload)> {
        let mut timer = self.timer(operation);
        let sent = self.send(call, resend, counted(upload, &timer)).await;
        timer.observe(&sent);
        let (reply, payload) = sent?;
        let state = (payload, timer, self.live.retired.clone());
        let payload = stream::try_unfold(state, async |(mut payload, mut timer, retired)| {
            let next = retired.run_until_cancelled(payload.try_next()).await;
            let next = next.unwrap_or_else(|| Err(io::Error::other("the sandbox no longer runs")));
            let Some(chunk) = next.inspect_err(|_| timer.fail("transfer_broken"))? else {
                return Ok(None);
            };
            timer.bytes().add(chunk.len());
            Ok(Some((chunk, (payload, timer, retired))))
        });
        Ok((reply, payload.boxed()))
    }

    pub(crate) fn timer(&self, operation: &'static str) -> Timer {
        self.control.recorder.timer_in(self.live.series.clone(), &self.live.sandbox.id, operation)
    }

    /// Makes a call without a record, and sees it through broken links as far as `resend` allows.
    pub(crate) async fn send<C: Call>(
        &self,
        mut call: C,
        resend: Resend<C>,
        mut upload: Upload,
    ) -> Result<(C::Reply, Payload)> {
        let repeatable = !matches!(resend, Resend::Never) && !matches!(upload, Upload::Stream(_));
        let mut live = self.live.clone();
        // When it first left, and for which agent.
        let mut first: Option<(Instant, String)> = None;
        let mut cause = String::new();
        let mut tries = Tries::new();
        while tries.allow_another() {
            let relink = async {
                if live.retired.is_cancelled() {
                    live = self.control.live(self.control.load(&live.sandbox.id).await?)?;
                }
                live.retired.run_until_cancelled(self.control.link(&live)).await.transpose()
            };
            let link = match relink.await {
                Ok(Some(link)) => {
                    link.with_reply_memory(self.reply_memory.as_ref().and_then(Weak::upgrade))
                }
                Ok(None) => continue,
                Err(ended @ Error::WrongState { reason: Some(_), .. }) => return Err(ended),
                // Any other error would say that nothing was done, but the call may go on, as after a resume.
                Err(error) if first.is_some() => {
                    return Err(Error::OutcomeUnknown(error.to_string()));
                }
                Err(error) => return Err(error),
            };
            // Only now, so that a sandbox that has ended is reported as that.
            match (&first, &resend) {
                (None, _) => first = Some((Instant::now(), link.boot_id().to_owned())),
                (Some(_), _) if !repeatable => break,
                (Some((_, boot_id)), Resend::WithId(_)) if boot_id != link.boot_id() => {
                    return Err(Error::OutcomeUnknown("the sandbox's agent was restarted".into()));
                }
                (Some((at, _)), Resend::WithId(once)) => {
                    once(&mut call).first_sent = Some(at.elapsed())
                }
                (Some(_), _) => {}
            }
            let sent_at = Instant::now();
            let replied =
                live.retired.run_until_cancelled(link.exchange(&call, upload.payload())).await;
            waited_for_sandbox(sent_at.elapsed());
            match replied {
                Some(Ok(reply)) => return Ok(reply),
                Some(Err(LinkError::Refused(refusal))) => return Err(refusal.into()),
                Some(Err(LinkError::Protocol(cause))) => return Err(Error::BadReply(cause)),
                Some(Err(LinkError::Payload(cause))) => return Err(Error::Upload(cause)),
                Some(Err(LinkError::Dropped(dropped))) => cause = dropped,
                None => cause = "the sandbox was paused".into(),
            }
            // The link notices a moment after its calls do that it is closed.
            tokio::time::sleep(std::time::Duration::from_millis(10)).await;
        }
        Err(Error::OutcomeUnknown(cause))
    }
}

impl Upload {
    fn payload(&mut self) -> Option<Payload> {
        match std::mem::replace(self, Self::None) {
            Self::None => None,
            Self::Whole(bytes) => {
                *self = Self::Whole(bytes.clone());
                Some(stream::iter([Ok(bytes)]).boxed())
            }
            Self::Stream(payload) => Some(payload),
        }
    }
}

fn counted(upload: Upload, timer: &Timer) -> Upload {
    let count = timer.bytes().clone();
    match upload {
        Upload::None => Upload::None,
        Upload::Whole(bytes) => {
            count.add(bytes.len());
            Upload::Whole(bytes)
        }
        Upload::Stream(payload) => {
            Upload::Stream(payload.inspect_ok(move |chunk| count.add(chunk.len())).boxed())
        }
    }
}
