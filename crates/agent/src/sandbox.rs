//! The calls about the sandbox as a whole.

use sandgate_link::{
    Refusal,
    calls::{Activity, Configure, Status},
};

use crate::{buffers, clock::Clock, disk::Disk, environment::Environment};

pub(crate) async fn configure(
    environment: &Environment,
    disk: &Disk,
    clock: &Clock,
    call: Configure,
) -> Result<(), Refusal> {
    environment.extend(call.env, &call.defaults)?;
    call.cpus.into_iter().for_each(|cpus| environment.fit_to(cpus));
    call.memory_bytes.into_iter().for_each(buffers::fit_to);
    if let Some(bytes) = call.disk_bytes {
        disk.limit_to(bytes).await.map_err(|error| Refusal::cannot("limit the disk", error))?;
    }
    clock.limit(
        call.idle_timeout.saturating_add(call.grace),
        call.lifetime_left.saturating_add(call.grace),
    );
    Ok(())
}

pub(crate) async fn status(clock: &Clock, call: Status) -> Result<Activity, Refusal> {
    if call.touch {
        drop(clock.busy());
    }
    Ok(Activity { idle_for: clock.idle_for() })
}
