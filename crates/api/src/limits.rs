//! Limits requests in flight and the memory for their bodies, per key and for the whole gateway.
//!
//! A request slot is the right to have one request in flight. Each request starts with an empty
//! [`RequestPermit`], and takes a slot only once it is authenticated. So an unauthenticated request
//! holds no slot, and a refusal is rendered in the dialect's own format.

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

/// The `[limits]` table of the configuration. Each limit applies per replica.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    pub max_connections: NonZeroU32,
    max_requests: NonZeroU32,
    max_requests_per_key: NonZeroU32,
    /// The memory for all buffered request and reply bodies. One key may use half.
    max_body_memory: ByteSize,
    /// How long a body waits for that memory.
    memory_wait_s: Seconds,
    pub(crate) max_upload: ByteSize,
    /// How long a new connection may take to send its first request's headers.
    pub(crate) header_timeout_s: Seconds,
    /// How long a client may go without sending more of its body or reading more of its reply.
    pub(crate) stall_timeout_s: Seconds,
}

impl Limits {
    /// Rejects values that would make ordinary calls fail, such as a size without its unit.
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

/// The request slots and body memory that are still free, in total and per key.
pub(crate) struct Capacity {
    pub(crate) limits: Limits,
    global: Quota,
    by_key: Mutex<HashMap<String, Quota>>,
}

#[derive(Clone)]
struct Quota {
    slots: Arc<Semaphore>,
    bytes: Arc<Semaphore>,
}

/// The slot and memory that one request holds. Both are released when the reply ends.
#[derive(Clone)]
pub(crate) struct RequestPermit(Arc<Reservations>);

struct Reservations {
    capacity: Arc<Capacity>,
    declared_length: u64,
    per_key: OnceLock<Quota>,
    slots: OnceLock<[OwnedSemaphorePermit; 2]>,
    bytes: Mutex<Option<[OwnedSemaphorePermit; 2]>>,
}

impl Quota {
    fn new(slots: NonZeroU32, bytes: u64) -> Self {
        let semaphore =
            |size: u64| Semaphore::new(Semaphore::MAX_PERMITS.min(size as usize)).into();
        Self { slots: semaphore(slots.get().into()), bytes: semaphore(bytes) }
    }
}

impl Capacity {
    pub(crate) fn new(limits: Limits) -> Arc<Self> {
        let global = Quota::new(limits.max_requests, limits.max_body_memory.0);
        Arc::new(Self { limits, global, by_key: Mutex::default() })
    }

    pub(crate) fn permit(self: &Arc<Self>, declared_length: u64) -> RequestPermit {
        RequestPermit(Arc::new(Reservations {
            capacity: self.clone(),
            declared_length,
            per_key: OnceLock::new(),
            slots: OnceLock::new(),
            bytes: Mutex::default(),
        }))
    }

    fn bytes_per_key(&self) -> u64 {
        self.limits.max_body_memory.0 / 2
    }

    fn quota_of(&self, key: &str) -> Quota {
        let mut quotas = self.by_key.lock();
        quotas.get(key).cloned().unwrap_or_else(|| {
            let fresh = Quota::new(self.limits.max_requests_per_key, self.bytes_per_key());
            quotas.insert(key.to_owned(), fresh.clone());
            fresh
        })
    }
}

impl RequestPermit {
    pub(crate) fn of(request: &Extensions) -> Self {
        request.get::<Self>().expect("the server gives each request a permit").clone()
    }

    /// Sets the key that the request counts against. Later calls have no effect.
    pub(crate) fn set_key(&self, key: Option<&str>) {
        self.0.per_key.get_or_init(|| self.0.capacity.quota_of(key.unwrap_or_default()));
    }

    /// Takes a request slot for this key, or fails at once if none is free.
    pub(crate) fn acquire_slot(&self, key: Option<&str>) -> Result<()> {
        let limits = &self.0.capacity.limits;
        if self.0.declared_length > limits.max_upload.0 {
            return Err(too_large(format_args!("{} (max_upload)", limits.max_upload)));
        }
        self.set_key(key);
        if self.0.slots.get().is_some() {
            return Ok(());
        }
        let take = |quota: &Quota, whose, max, setting| {
            quota.slots.clone().try_acquire_owned().map_err(|_| {
                overloaded(format!("{whose} has {max} requests in flight already ({setting})"))
            })
        };
        let [per_key, global] = self.0.quotas();
        let per_key =
            take(per_key, "this key", limits.max_requests_per_key, "max_requests_per_key")?;
        let global = take(global, "the gateway", limits.max_requests, "max_requests")?;
        self.0.slots.set([per_key, global]).ok();
        Ok(())
    }

    /// Waits for a request slot, for a call that must not be refused.
    pub(crate) async fn wait_for_slot(&self) {
        self.0.slots.set(take_both(self.0.quotas().map(|quota| &quota.slots), 1).await).ok();
    }

    /// Reserves memory for a body of up to `max` bytes. The whole amount is reserved at once,
    /// because requests that each held a part could deadlock.
    pub(crate) async fn reserve_body(&self, max: u64) -> Result<()> {
        let capacity = &self.0.capacity;
        let declared = Some(self.0.declared_length).filter(|length| *length > 0);
        let needed = declared.map_or(max.min(capacity.bytes_per_key()), |length| length.min(max));
        self.reserve_exact(needed).await
    }

    /// Reserves memory for a request or reply body of known length.
    pub(crate) async fn reserve_exact(&self, needed: u64) -> Result<()> {
        let capacity = &self.0.capacity;
        if needed <= SMALL_BODY || self.0.bytes.lock().is_some() {
            return Ok(());
        }
        if needed > capacity.bytes_per_key() {
            let half = ByteSize(capacity.bytes_per_key());
            return Err(too_large(format_args!("{half} (half of max_body_memory)")));
        }
        let taking = take_both(self.0.quotas().map(|quota| &quota.bytes), needed as u32);
        let taken = timeout(capacity.limits.memory_wait_s.0, taking).await.map_err(|_| {
            overloaded("other requests' bodies fill the memory for them (max_body_memory)".into())
        })?;
        *self.0.bytes.lock() = Some(taken);
        Ok(())
    }

    /// Makes large replies from sandboxes to this caller reserve memory, which stays reserved until
    /// this request's reply ends.
    pub(crate) fn track_reply_memory(&self, caller: Caller) -> Caller {
        caller.with_reply_memory(Arc::<Reservations>::downgrade(&self.0))
    }

    /// Waits for memory for a reply. See [`MessageMemory`].
    pub(crate) async fn reserve_reply(&self, bytes: usize) {
        self.0.reserve(bytes).await;
    }

    /// Releases all but `bytes` of the reserved memory.
    pub(crate) fn shrink_reservation(&self, bytes: usize) {
        for permit in self.0.bytes.lock().iter_mut().flatten() {
            drop(permit.split(permit.num_permits().saturating_sub(bytes)));
        }
    }
}

impl Reservations {
    /// The key's quota and then the global one. In this order, a request that waits for its key's
    /// quota holds nothing that other keys need.
    fn quotas(&self) -> [&Quota; 2] {
        [self.per_key.get_or_init(|| self.capacity.quota_of("")), &self.capacity.global]
    }
}

/// Waits without a time limit, because the command has already run and its result must not be lost.
impl MessageMemory for Reservations {
    fn reserve(&self, bytes: usize) -> BoxFuture<'_, ()> {
        Box::pin(async move {
            // The link buffers up to one stream window anyway, so smaller replies need not wait.
            if bytes > STREAM_WINDOW as usize {
                // Release the request body's memory first. Requests that waited while holding it
                // could deadlock.
                *self.bytes.lock() = None;
                let needed = (bytes as u64).min(self.capacity.bytes_per_key()).min(u32::MAX.into());
                let taken = take_both(self.quotas().map(|quota| &quota.bytes), needed as u32).await;
                *self.bytes.lock() = Some(taken);
            }
        })
    }
}

impl<S: Sync> FromRequestParts<S> for RequestPermit {
    type Rejection = std::convert::Infallible;

    async fn from_request_parts(
        parts: &mut Parts,
        _: &S,
    ) -> std::result::Result<Self, Self::Rejection> {
        Ok(Self::of(&parts.extensions))
    }
}

async fn take_both(
    [per_key, global]: [&Arc<Semaphore>; 2],
    count: u32,
) -> [OwnedSemaphorePermit; 2] {
    let per_key = per_key.clone().acquire_many_owned(count).await;
    [per_key, global.clone().acquire_many_owned(count).await]
        .map(|taken| taken.expect("never closed"))
}

pub(crate) fn too_large(limit: impl std::fmt::Display) -> ApiError {
    let message = format!("the body is larger than {limit}");
    ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "too_large", message)
}

fn overloaded(message: String) -> ApiError {
    ApiError::new(StatusCode::TOO_MANY_REQUESTS, "overloaded", message)
}
