//! Warm pools: machines that run before anybody has asked for them.
//!
//! Each is an ordinary sandbox of [`POOL_OWNER`], so it is metered, capped and swept like any other.
//! It is made as for a key with no login and no profile, and no call is let into it. A start that
//! matches ends it and takes over its machine, in the transaction that admits the start.
//!
//! A start gets just the size that it asks for, and two sizes are asked for by users who name none:
//! the gateway's default and that of ROCK's SDKs. So a pool that names none has a [`Shelf`] for each,
//! and its places go to the ones in demand.

mod shelf;
mod stocking;

use std::{collections::HashMap, fmt::Display, sync::Arc, time::Duration};

use jiff::Timestamp;
use sandgate_backends::Launch;
use sandgate_model::{ByteSize, Image, Resources};
use serde::Deserialize;

pub(crate) use self::shelf::Shelf;
use crate::{Error, ImageAliases, Result, Settings, Site, StartRequest};

/// No stored key can have this name.
pub(crate) const POOL_OWNER: &str = "(pool)";
const MAX_SIZE: u32 = 1000;
/// A shelf gives up its places once another has been asked for this much later than it.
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
    shelves: Vec<Arc<Shelf>>,
}

impl Pools {
    pub(crate) fn new(
        configs: Vec<PoolConfig>,
        sites: &[Arc<Site>],
        settings: &Settings,
        images: &ImageAliases,
        node: &str,
    ) -> Result<Self> {
        let mut pools = Vec::<Pool>::new();
        for PoolConfig { name, backend, image, size, cpus, memory, network } in configs {
            // The command line can narrow the backends.
            let Some(site) = sites.iter().find(|site| site.name == backend) else { continue };
            let name = name.unwrap_or_else(|| format!("{backend}/{}", image.trim()));
            let refuse = |cause: &dyn Display| Error::invalid(&format!("the pool `{name}`"), cause);
            if pools.iter().any(|pool| pool.name == name) {
                return Err(refuse(&"there are two; give each a `name`"));
            }
            let neighbours = pools.iter().filter(|pool| pool.backend == backend);
            let room =
                site.max_sandboxes.map(|cap| cap - neighbours.map(|pool| pool.size).sum::<u32>());
            let most = room.unwrap_or(MAX_SIZE).min(MAX_SIZE);
            if size > most {
                return Err(refuse(&format_args!("`size` can be {most} at most on this backend")));
            }

            let shelf = |cpus, memory| {
                let image =
                    Image { reference: image.trim().into(), vouched: true, ..Image::default() };
                let request = StartRequest { cpus, memory, network, ..Default::default() };
                Shelf::new(&name, image, request, site, settings, images, node)
            };
            let usual = shelf(cpus, memory).map_err(|error| refuse(&error))?;
            let rock = shelf(
                cpus.or(Some(StartRequest::ROCK_CPUS)),
                memory.or(Some(StartRequest::ROCK_MEMORY)),
            );
            // If that size is refused here, it is for ROCK's starts too.
            let rock = rock.ok().filter(|rock| rock.resources != usual.resources);
            let shelves = [usual].into_iter().chain(rock).map(Arc::new).collect();
            pools.push(Pool { name, backend, size, shelves });
        }
        Ok(Self(pools))
    }

    pub(crate) fn have_image(&self, site: &Site, launch: &Launch) -> bool {
        self.0.iter().flat_map(|pool| &pool.shelves).any(|shelf| shelf.has_image(site, launch))
    }

    /// The shelf whose machines are just what this launch would get. A pool that names that size comes first.
    pub(crate) fn serving(
        &self,
        site: &Site,
        launch: &Launch,
        resources: &Resources,
    ) -> Option<Arc<Shelf>> {
        let matches = self.0.iter().filter_map(|pool| {
            Some((pool, pool.shelves.iter().find(|shelf| shelf.serves(site, launch, resources))?))
        });
        matches.min_by_key(|(pool, _)| pool.shelves.len()).map(|(_, shelf)| shelf.clone())
    }
}

impl Pool {
    /// How many machines each shelf is to hold, given when each was last asked for.
    fn shares(&self, demand: &HashMap<String, Timestamp>) -> Vec<u32> {
        let asked = self.shelves.iter().map(|shelf| demand.get(&shelf.fingerprint).copied());
        share(self.size, &Vec::from_iter(asked))
    }
}

/// Evenly among those in demand, or among all before the first start. The first get what is left over.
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
