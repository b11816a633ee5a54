//! Warm pools: machines that run before anybody has asked for them.
//!
//! Each is an ordinary sandbox of the owner `(pool)`, so it is metered, capped and swept like any other. No
//! call is let into it. A start that matches ends it and takes over its machine, in the transaction that
//! admits the start.
//!
//! A start gets exactly the size that it asks for, and a user who names none asks for the gateway's default
//! or for an SDK's. So a pool that names no size has a [`PoolSizeClass`] for each of those, and divides its
//! places among the classes that are in demand.

mod size_class;

use std::{collections::HashMap, fmt::Display, sync::Arc, time::Duration};

use jiff::Timestamp;
use sandgate_backends::Launch;
use sandgate_model::{ByteSize, Image, Resources, scheduling::ImageAliases};
use serde::Deserialize;

pub(crate) use self::size_class::PoolSizeClass;
use super::request::StartRequest;
use crate::{
    Error, Result,
    backends::{Backends, ConfiguredBackend},
    settings::Settings,
};

const MAX_SIZE: u32 = 1000;
/// A class gives up its places once another has been asked for this much later than it.
const DEMAND_LASTS: Duration = Duration::from_secs(600);

/// A `[[pools]]` table.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PoolConfig {
    name: Option<String>,
    pub backend: String,
    image: String,
    size: u32,
    cpus: Option<f64>,
    memory: Option<ByteSize>,
    network: Option<bool>,
}

pub(crate) struct Pools(Vec<Pool>);

struct Pool {
    name: String,
    backend: String,
    size: u32,
    classes: Vec<Arc<PoolSizeClass>>,
}

impl Pools {
    pub(crate) fn new(
        configs: Vec<PoolConfig>,
        sdk_default_sizes: &[(f64, ByteSize)],
        backends: &Backends,
        settings: &Settings,
        aliases: &ImageAliases,
    ) -> Result<Self> {
        let mut pools = Vec::<Pool>::new();
        for PoolConfig { name, backend, image, size, cpus, memory, network } in configs {
            // The command line can narrow the backends.
            let Ok(configured) = backends.named(&backend) else { continue };
            let name = name.unwrap_or_else(|| format!("{backend}/{}", image.trim()));
            let refuse = |cause: &dyn Display| Error::invalid(&format!("the pool `{name}`"), cause);
            if pools.iter().any(|pool| pool.name == name) {
                return Err(refuse(&"there are two; give each a `name`"));
            }
            let neighbours = pools.iter().filter(|pool| pool.backend == backend);
            let room = configured
                .max_sandboxes
                .map(|cap| cap - neighbours.map(|pool| pool.size).sum::<u32>());
            let most = room.unwrap_or(MAX_SIZE).min(MAX_SIZE);
            if size > most {
                return Err(refuse(&format_args!("`size` can be {most} at most on this backend")));
            }

            let class = |cpus, memory| {
                let image =
                    Image { reference: image.trim().into(), vouched: true, ..Image::default() };
                let request = StartRequest { cpus, memory, network, ..Default::default() };
                PoolSizeClass::new(&name, image, request, configured, backends, settings, aliases)
            };
            let mut classes = vec![Arc::new(class(cpus, memory).map_err(|error| refuse(&error))?)];
            for (sdk_cpus, sdk_memory) in sdk_default_sizes {
                // If that size is refused here, the SDK's starts are refused too.
                let other = class(cpus.or(Some(*sdk_cpus)), memory.or(Some(*sdk_memory))).ok();
                let other =
                    other.filter(|it| classes.iter().all(|known| known.resources != it.resources));
                classes.extend(other.map(Arc::new));
            }
            pools.push(Pool { name, backend, size, classes });
        }
        Ok(Self(pools))
    }

    pub(crate) fn have_image(&self, backend: &ConfiguredBackend, launch: &Launch) -> bool {
        self.0.iter().flat_map(|pool| &pool.classes).any(|class| class.has_image(backend, launch))
    }

    /// The class whose machines are just what this launch would get. A pool that names that size comes first.
    pub(crate) fn serving(
        &self,
        backend: &ConfiguredBackend,
        launch: &Launch,
        resources: &Resources,
    ) -> Option<Arc<PoolSizeClass>> {
        let matches = self.0.iter().filter_map(|pool| {
            Some((
                pool,
                pool.classes.iter().find(|class| class.serves(backend, launch, resources))?,
            ))
        });
        matches.min_by_key(|(pool, _)| pool.classes.len()).map(|(_, class)| class.clone())
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The classes of the pools that have several, and so go by demand.
    pub(crate) fn competing_classes(&self) -> Vec<&Arc<PoolSizeClass>> {
        self.0.iter().filter(|pool| pool.classes.len() > 1).flat_map(|pool| &pool.classes).collect()
    }

    /// How many machines each class is to hold, given when each was last asked for.
    pub(crate) fn shares(
        &self,
        demand: &HashMap<String, Timestamp>,
    ) -> Vec<(&Arc<PoolSizeClass>, u32)> {
        let shares = self.0.iter().flat_map(|pool| {
            let asked = pool.classes.iter().map(|class| demand.get(&class.fingerprint).copied());
            pool.classes.iter().zip(share(pool.size, &Vec::from_iter(asked)))
        });
        shares.collect()
    }
}

/// Divides the places evenly among the classes in demand, or among all before the first start.
fn share(mut places: u32, last_asked: &[Option<Timestamp>]) -> Vec<u32> {
    let since = last_asked.iter().flatten().max().map(|latest| *latest - DEMAND_LASTS);
    let mut takers = last_asked.iter().filter(|at| **at >= since).count() as u32;
    let take = |at: &Option<Timestamp>| {
        if *at < since {
            return 0;
        }
        let share = places.div_ceil(takers);
        (places, takers) = (places - share, takers - 1);
        share
    };
    last_asked.iter().map(take).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn places_follow_the_latest_demand_however_long_ago_that_was() {
        let minute = |minute: i64| Timestamp::from_second(minute * 60).ok();
        assert_eq!(share(5, &[None, None]), [3, 2]);
        assert_eq!(share(5, &[None, minute(0)]), [0, 5]);
        assert_eq!(share(5, &[minute(0), minute(10)]), [3, 2]);
        assert_eq!(share(5, &[minute(11), minute(0)]), [5, 0]);
    }
}
