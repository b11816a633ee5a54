//! Tells a paused sandbox from one that has ended and left an old saved state behind.
//!
//! A pause and a snapshot both save a sandbox's state, and E2B keeps the last saved state until the
//! sandbox is deleted. If the sandbox then runs on and times out, E2B describes it as `paused`, and
//! would resume it without the work done since. The description's `endAt` is the time of the save.
//!
//! A saved state is stale if it is older than the sandbox's latest run, or if a snapshot saved it.
//! E2B forgets when a run began once it ends, and when a snapshot was taken once it is deleted, so
//! the gateway stores those times. All of them are E2B's, so the gateway's clock plays no part.

use jiff::Timestamp;

use super::api::{Api, SandboxInfo};
use crate::error::Result;

/// The time up to which a saved state of this sandbox is stale, as far as E2B still knows.
///
/// For a paused sandbox, `startedAt` belongs to the last run in which a save was attempted. So the
/// result also covers a pause that failed, which ends the sandbox and keeps the earlier state.
pub(super) async fn stale_until(api: &Api, info: &SandboxInfo) -> Result<Option<Timestamp>> {
    let snapshot = match api.newest_snapshot(&info.id).await? {
        Some(name) => api.newest_build(&name).await?,
        None => None,
    };
    Ok(info.started_at.max(snapshot.map(|build| build.created_at)))
}

/// Whether the sandbox has ended although E2B calls it paused. `stored` is an earlier result of
/// [`stale_until`].
pub(super) async fn is_stale(
    api: &Api,
    info: &SandboxInfo,
    stored: Option<Timestamp>,
) -> Result<bool> {
    let saved_at = info.end_at.filter(|_| info.is_paused());
    Ok(saved_at.is_some() && (saved_at <= stored || saved_at <= stale_until(api, info).await?))
}
