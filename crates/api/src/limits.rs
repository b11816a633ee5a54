//! Keeps one key, or all together, from growing the gateway without bound.
//!
//! Each request comes with an empty [`Pass`]. The extractor that finds out whose request it is takes
//! a seat with it, so a refusal comes in the dialect's own form, and a stranger holds no seat.

use std::{
    collections::HashMap,
    num::NonZeroU32,
    sync::{Arc, OnceLock},
};

use axum::{
    extract::FromRequestParts,
    http::{Extensions, StatusCode, request::Parts},
};
use futures::future::BoxFuture;
use parking_lot::Mutex;
use sandgate_control::{Caller, Error};
use sandgate_link::wire::{MessageMemory, STREAM_WINDOW};
use sandgate_model::{ByteSize, Seconds};
use serde::Deserialize;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::timeout,
};

use crate::error::{ApiError, Result};

/// A body up to this size is not counted, so a poll never waits behind large ones.
pub(crate) const SMALL_BODY: u64 = 64 << 10;
const MIN_SIZE: ByteSize = ByteSize::mib(1);

/// The `[limits]` table of the configuration. Each limit holds for one replica.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    pub max_connections: NonZeroU32,
    max_requests: NonZeroU32,
    max_requests_per_key: NonZeroU32,
    /// For all bodies that are held whole, of requests and of replies. One key may use half.
    max_body_memory: ByteSize,
    /// How long a body waits for that memory.
    memory_wait_s: Seconds,
    pub(crate) max_upload: ByteSize,
    /// For the head of a connection's first request.
    pub(crate) header_timeout_s: Seconds,
    /// For a client that sends none of its body, or takes none of its reply.
    pub(crate) stall_timeout_s: Seconds,
}

impl Limits {
    /// Refuses values that would turn away ordinary calls, such as a size without its unit.
    pub fn check(&self) -> sandgate_control::Result<()> {
        for (key, size) in
            [("max_body_memory", self.max_body_memory), ("max_upload", self.max_upload)]
        {
            if size < MIN_SIZE {
                return Err(Error::invalid(
                    key,
                    format_args!("expected at least {MIN_SIZE}, with a unit"),
                ));
            }
        }
        for (key, time) in
            [("header_timeout_s", self.header_timeout_s), ("stall_timeout_s", self.stall_timeout_s)]
        {
            if time.0.is_zero() {
                return Err(Error::invalid(key, "must be above zero"));
            }
        }
        Ok(())
    }
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            max_connections: const { NonZeroU32::new(40_000).expect("above zero") },
            max_requests: const { NonZeroU32::new(30_000).expect("above zero") },
            max_requests_per_key: const { NonZeroU32::new(15_000).expect("above zero") },
            max_body_memory: ByteSize::gib(1),
            memory_wait_s: Seconds::new(30),
            max_upload: ByteSize::gib(64),
            header_timeout_s: Seconds::new(30),
            stall_timeout_s: Seconds::new(600),
        }
    }
}

/// What is left of the limits.
pub(crate) struct Capacity {
    pub(crate) limits: Limits,
    all: Share,
    by_key: Mutex<HashMap<String, Share>>,
}

#[derive(Clone)]
struct Share {
    seats: Arc<Semaphore>,
    bytes: Arc<Semaphore>,
}

/// What one request has taken. It is given back when the reply has ended.
#[derive(Clone)]
pub(crate) struct Pass(Arc<Taken>);

struct Taken {
    capacity: Arc<Capacity>,
    declared_length: u64,
    own: OnceLock<Share>,
    seats: OnceLock<[OwnedSemaphorePermit; 2]>,
    bytes: Mutex<Option<[OwnedSemaphorePermit; 2]>>,
}

impl Share {
    fn new(seats: NonZeroU32, bytes: u64) -> Self {
        let semaphore =
            |size: u64| Semaphore::new(Semaphore::MAX_PERMITS.min(size as usize)).into();
        Self { seats: semaphore(seats.get().into()), bytes: semaphore(bytes) }
    }
}

impl Capacity {
    pub(crate) fn new(limits: Limits) -> Arc<Self> {
        let all = Share::new(limits.max_requests, limits.max_body_memory.0);
        Arc::new(Self { limits, all, by_key: Mutex::default() })
    }

    pub(crate) fn pass(self: &Arc<Self>, declared_length: u64) -> Pass {
        Pass(Arc::new(Taken {
            capacity: self.clone(),
            declared_length,
            own: OnceLock::new(),
            seats: OnceLock::new(),
            bytes: Mutex::default(),
        }))
    }

    fn bytes_per_key(&self) -> u64 {
        self.limits.max_body_memory.0 / 2
    }

    fn share_of(&self, key: &str) -> Share {
        let mut shares = self.by_key.lock();
        shares.get(key).cloned().unwrap_or_else(|| {
            let fresh = Share::new(self.limits.max_requests_per_key, self.bytes_per_key());
            shares.insert(key.to_owned(), fresh.clone());
            fresh
        })
    }
}

impl Pass {
    pub(crate) fn of(request: &Extensions) -> Self {
        request.get::<Self>().expect("the server gives each request a pass").clone()
    }

    /// Says whose request it is. The first answer holds.
    pub(crate) fn belongs_to(&self, key: Option<&str>) {
        self.0.own.get_or_init(|| self.0.capacity.share_of(key.unwrap_or_default()));
    }

    /// Takes a seat for this key's request, or refuses it at once.
    pub(crate) fn enter(&self, key: Option<&str>) -> Result<()> {
        let limits = &self.0.capacity.limits;
        if self.0.declared_length > limits.max_upload.0 {
            return Err(too_large(format_args!("{} (max_upload)", limits.max_upload)));
        }
        self.belongs_to(key);
        if self.0.seats.get().is_some() {
            return Ok(());
        }
        let take = |share: &Share, whose, most, setting| {
            share.seats.clone().try_acquire_owned().map_err(|_| {
                overloaded(format!("{whose} has {most} requests in flight already ({setting})"))
            })
        };
        let [own, all] = self.0.shares();
        let own = take(own, "this key", limits.max_requests_per_key, "max_requests_per_key")?;
        let all = take(all, "the gateway", limits.max_requests, "max_requests")?;
        self.0.seats.set([own, all]).ok();
        Ok(())
    }

    /// For a call that must not be refused.
    pub(crate) async fn wait_for_seat(&self) {
        self.0.seats.set(take_both(self.0.shares().map(|share| &share.seats), 1).await).ok();
    }

    /// Reserves memory for a body of up to `most` bytes. It is taken all at once, since bodies that
    /// each had a part would wait for each other.
    pub(crate) async fn hold(&self, most: u64) -> Result<()> {
        let capacity = &self.0.capacity;
        let declared = Some(self.0.declared_length).filter(|length| *length > 0);
        let needed = declared.map_or(most.min(capacity.bytes_per_key()), |length| length.min(most));
        self.hold_exactly(needed).await
    }

    /// Reserves memory for a body, of the request or of its reply, whose length is known.
    pub(crate) async fn hold_exactly(&self, needed: u64) -> Result<()> {
        let capacity = &self.0.capacity;
        if needed <= SMALL_BODY || self.0.bytes.lock().is_some() {
            return Ok(());
        }
        if needed > capacity.bytes_per_key() {
            let half = ByteSize(capacity.bytes_per_key());
            return Err(too_large(format_args!("{half} (half of max_body_memory)")));
        }
        let taking = take_both(self.0.shares().map(|share| &share.bytes), needed as u32);
        let taken = timeout(capacity.limits.memory_wait_s.0, taking).await.map_err(|_| {
            overloaded("other requests' bodies fill the memory for them (max_body_memory)".into())
        })?;
        *self.0.bytes.lock() = Some(taken);
        Ok(())
    }

    /// Makes sandboxes' large replies to this caller wait for memory, and keep it until this request's reply has ended.
    pub(crate) fn counting_replies_to(&self, caller: Caller) -> Caller {
        caller.with_reply_memory(Arc::<Taken>::downgrade(&self.0))
    }

    /// See [`MessageMemory`].
    pub(crate) async fn hold_for_reply(&self, bytes: usize) {
        self.0.reserve(bytes).await;
    }

    /// Gives back what a body of unknown length did not need.
    pub(crate) fn hold_only(&self, bytes: usize) {
        for permit in self.0.bytes.lock().iter_mut().flatten() {
            drop(permit.split(permit.num_permits().saturating_sub(bytes)));
        }
    }
}

impl Taken {
    /// The key's own comes first, so that its waiting requests hold nothing of the others'.
    fn shares(&self) -> [&Share; 2] {
        [self.own.get_or_init(|| self.capacity.share_of("")), &self.capacity.all]
    }
}

/// A command has run by now and its result must not be lost, so this waits for as long as it takes.
impl MessageMemory for Taken {
    fn reserve(&self, bytes: usize) -> BoxFuture<'_, ()> {
        Box::pin(async move {
            // The link has taken in this much already, so waiting would save nothing.
            if bytes > STREAM_WINDOW as usize {
                // Requests that kept their own bodies' memory meanwhile would wait for each other.
                *self.bytes.lock() = None;
                let needed = (bytes as u64).min(self.capacity.bytes_per_key()).min(u32::MAX.into());
                let taken = take_both(self.shares().map(|share| &share.bytes), needed as u32).await;
                *self.bytes.lock() = Some(taken);
            }
        })
    }
}

impl<S: Sync> FromRequestParts<S> for Pass {
    type Rejection = std::convert::Infallible;

    async fn from_request_parts(
        parts: &mut Parts,
        _: &S,
    ) -> std::result::Result<Self, Self::Rejection> {
        Ok(Self::of(&parts.extensions))
    }
}

async fn take_both([own, all]: [&Arc<Semaphore>; 2], count: u32) -> [OwnedSemaphorePermit; 2] {
    let own = own.clone().acquire_many_owned(count).await;
    [own, all.clone().acquire_many_owned(count).await].map(|taken| taken.expect("never closed"))
}

pub(crate) fn too_large(limit: impl std::fmt::Display) -> ApiError {
    let message = format!("the body is larger than {limit}");
    ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "too_large", message)
}

fn overloaded(message: String) -> ApiError {
    ApiError::new(StatusCode::TOO_MANY_REQUESTS, "overloaded", message)
}
