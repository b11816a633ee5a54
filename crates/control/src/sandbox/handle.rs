//! Calls to a running sandbox's agent. No database is on this path while the link holds.

use std::{
    io,
    sync::{Arc, Weak},
};

use bytes::Bytes;
use derive_new::new;
use futures::{StreamExt, TryStreamExt, stream};
use sandgate_link::{
    LinkError, Payload, RefusalKind,
    calls::{Activity, Call, CallId, FindAccount, FoundAccount, GetStatistics, Statistics, Status},
    wire::MessageMemory,
};
use sandgate_model::Sandbox;
use tokio::time::Instant;

use crate::{
    Error, Result,
    auth::Keys,
    digest::digest,
    lifecycle::Connections,
    links::LinkEntry,
    metering::{Recorder, Timer, waited_for_sandbox},
    retry::Tries,
    settings::Settings,
};

/// The parts that every [`Handle`] uses.
#[derive(new)]
pub(crate) struct Client {
    pub(super) connections: Arc<Connections>,
    keys: Arc<Keys>,
    recorder: Arc<Recorder>,
    settings: Arc<Settings>,
}

/// The right to use one sandbox, which was running when this was made.
#[derive(Clone, new)]
#[new(visibility = "pub(super)")]
pub struct Handle {
    client: Arc<Client>,
    entry: Arc<LinkEntry>,
    reply_memory: Option<Weak<dyn MessageMemory>>,
}

/// What to do with a call whose link broke before the reply came.
pub(super) enum Resend<C> {
    /// Report that its outcome is unknown.
    Never,
    /// Send it again, since that does no harm.
    Freely,
    /// Send it again to the same agent, which recognises its id.
    WithId(fn(&mut C) -> &mut CallId),
}

/// Bytes that follow a call.
pub enum Upload {
    None,
    Whole(Bytes),
    /// Cannot be sent twice.
    Stream(Payload),
}

impl Handle {
    /// The record as it was when this replica first linked to the sandbox.
    pub fn sandbox(&self) -> &Sandbox {
        &self.entry.sandbox
    }

    /// The most bytes of one stream of a command's output.
    pub fn output_cap(&self) -> usize {
        self.client.settings.max_output.0 as usize
    }

    /// Whether this text is one of the gateway's keys, and so must be kept from the sandbox.
    pub fn is_gateway_key(&self, secret: &str) -> bool {
        self.client.keys.is_key(secret)
    }

    /// See [`FindAccount`] for `provide`.
    pub async fn account(&self, name: &str, provide: bool) -> Result<FoundAccount> {
        let call = FindAccount { name: name.to_owned(), provide };
        Ok(self.send(call, Resend::Freely, Upload::None).await?.0)
    }

    /// The user of the sandbox's login, or else `fallback`. It is added on first use, and then remembered.
    pub async fn login_account(&self, fallback: &str) -> Result<&FoundAccount> {
        let name = self.sandbox().terms.login.user.as_deref().unwrap_or(fallback);
        self.entry.login_account.get_or_try_init(|| self.account(name, true)).await
    }

    /// Counts as a call, which restarts the idle clock.
    pub async fn touch(&self) -> Result<Activity> {
        self.call("status", Status { touch: true }, Resend::Freely).await
    }

    /// Does not count as a call.
    pub async fn statistics(&self) -> Result<Statistics> {
        self.call("statistics", GetStatistics, Resend::Freely).await
    }

    /// The id under which the agent runs something only once. It depends on the sandbox, since a fork may
    /// remember the original's results.
    pub(super) fn once(&self, idempotency_key: Option<&str>) -> CallId {
        let id =
            idempotency_key.map_or_else(rand::random, |key| digest(&(&self.sandbox().id, key)));
        CallId { id, chosen_by_caller: idempotency_key.is_some(), first_sent: None }
    }

    /// Makes a call, and records it under `operation`.
    pub(super) async fn call<C: Call>(
        &self,
        operation: &'static str,
        call: C,
        resend: Resend<C>,
    ) -> Result<C::Reply> {
        self.upload(operation, call, resend, Upload::None).await
    }

    /// As [`Handle::call`], with bytes that go in.
    pub(super) async fn upload<C: Call>(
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
    pub(super) async fn exchange<C: Call>(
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
        let state = (payload, timer, self.entry.retired.clone());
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

    /// Makes a call without a record, for when it is no error that its process does not exist.
    pub(super) async fn send_if_found<C: Call>(&self, call: C) -> Result<Option<C::Reply>> {
        match self.send(call, Resend::Freely, Upload::None).await {
            Err(Error::Refused(refusal)) if refusal.kind == RefusalKind::NotFound => Ok(None),
            sent => sent.map(|(reply, _)| Some(reply)),
        }
    }

    pub(super) fn timer(&self, operation: &'static str) -> Timer {
        self.client.recorder.timer_in(self.entry.series.clone(), &self.entry.sandbox.id, operation)
    }

    /// Makes a call without a record, and sends it again after a broken link if `resend` allows.
    pub(super) async fn send<C: Call>(
        &self,
        mut call: C,
        resend: Resend<C>,
        mut upload: Upload,
    ) -> Result<(C::Reply, Payload)> {
        let repeatable = !matches!(resend, Resend::Never) && !matches!(upload, Upload::Stream(_));
        let mut entry = self.entry.clone();
        // When the call was first sent, and to which run of the agent.
        let mut first: Option<(Instant, String)> = None;
        let mut cause = String::new();
        let mut tries = Tries::new();
        while tries.allow_another() {
            let relink = async {
                if entry.retired.is_cancelled() {
                    entry = self.client.connections.entry(&entry.sandbox.id).await?;
                }
                entry
                    .retired
                    .run_until_cancelled(self.client.connections.link(&entry))
                    .await
                    .transpose()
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
            // Decided after the redial, so that a sandbox that has ended is reported as ended.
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
                entry.retired.run_until_cancelled(link.exchange(&call, upload.payload())).await;
            waited_for_sandbox(sent_at.elapsed());
            match replied {
                Some(Ok(reply)) => return Ok(reply),
                Some(Err(LinkError::Dropped(dropped))) => cause = dropped,
                Some(Err(error)) => return Err(error.into()),
                None => cause = "the sandbox was paused".into(),
            }
            Tries::pause().await;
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
