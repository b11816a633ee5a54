//! Caps on the number of sandboxes, and how free capacity is shared among queued starts.

use std::collections::{BTreeMap, HashMap};

use serde::Deserialize;

use crate::State;

/// The owner of pooled sandboxes. No stored key can have this name.
pub const POOL_OWNER: &str = "(pool)";
const MAX_QUEUED: u32 = 1000;
/// The default cap on paused sandboxes and on snapshots. It is high because a training run may
/// pause every sandbox between steps, or take a snapshot per task.
const MAX_PAUSED_OR_SNAPSHOTS: u32 = 10_000;

/// The `[keys]` table, by key name. The entry `*` supplies defaults.
#[derive(Clone, Debug, Default, Deserialize)]
pub struct KeyLimits(BTreeMap<String, Limits>);

#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Limits {
    max_sandboxes: Option<u32>,
    max_queued: Option<u32>,
    max_paused: Option<u32>,
    max_snapshots: Option<u32>,
}

impl KeyLimits {
    pub fn names(&self) -> impl Iterator<Item = &String> {
        self.0.keys().filter(|name| *name != "*")
    }

    pub fn max_sandboxes(&self, key: Option<&str>) -> Option<u32> {
        self.find(key, |limits| limits.max_sandboxes).filter(|_| key != Some(POOL_OWNER))
    }

    pub fn max_queued(&self, key: Option<&str>) -> u32 {
        self.find(key, |limits| limits.max_queued).unwrap_or(MAX_QUEUED)
    }

    pub fn max_paused(&self, key: Option<&str>) -> u32 {
        self.find(key, |limits| limits.max_paused).unwrap_or(MAX_PAUSED_OR_SNAPSHOTS)
    }

    pub fn max_snapshots(&self, key: Option<&str>) -> u32 {
        self.find(key, |limits| limits.max_snapshots).unwrap_or(MAX_PAUSED_OR_SNAPSHOTS)
    }

    fn find(&self, key: Option<&str>, limit: fn(&Limits) -> Option<u32>) -> Option<u32> {
        key.into_iter().chain(["*"]).find_map(|name| limit(self.0.get(name)?))
    }
}

/// The number of active sandboxes with the same owner, backend, state, pool and `waits_for`.
#[derive(Clone, Debug)]
pub struct Tally {
    pub owner: Option<String>,
    pub backend: String,
    pub state: State,
    pub pool: Option<String>,
    pub waits_for: Vec<String>,
    pub count: u32,
}

/// The caps of all keys and backends.
pub struct Caps {
    pub keys: KeyLimits,
    /// Only the backends that have a cap.
    pub backends: HashMap<String, u32>,
}

/// Queued starts of one key that wait for the same backends.
pub struct QueueGroup<'a> {
    pub key: Option<&'a str>,
    pub backends: &'a [String],
    pub length: u32,
}

/// The free capacity at one moment, per backend and per key.
pub struct Capacity<'a> {
    limits: &'a KeyLimits,
    free: HashMap<&'a str, u32>,
    held: HashMap<Option<&'a str>, u32>,
}

impl Caps {
    /// How many queued starts could be admitted now.
    pub fn admissible(&self, tallies: &[Tally]) -> u32 {
        self.capacity(tallies).serve(&queue_groups(tallies)).iter().sum()
    }

    pub fn capacity<'a>(&'a self, tallies: &'a [Tally]) -> Capacity<'a> {
        let free = self.backends.iter().map(|(name, cap)| (name.as_str(), *cap)).collect();
        let mut capacity = Capacity { limits: &self.keys, free, held: HashMap::new() };
        for tally in tallies.iter().filter(|tally| tally.state != State::Queued) {
            capacity.take(&tally.backend, tally.count);
            // Ended sandboxes don't count against their key. Otherwise a backend that is down, and
            // cannot remove machines, would block the key on all backends.
            if !tally.state.has_ended() {
                *capacity.held.entry(tally.owner.as_deref()).or_default() += tally.count;
            }
        }
        capacity
    }
}

impl<'a> Capacity<'a> {
    pub fn has_room_on(&self, backend: &str) -> bool {
        self.free.get(backend) != Some(&0)
    }

    pub fn has_room_for(&self, key: Option<&str>) -> bool {
        self.limits.max_sandboxes(key).is_none_or(|cap| self.held_by(key) < cap)
    }

    /// Shares out the free capacity, and returns how many starts each group may admit. Each slot
    /// goes to the key that has the fewest sandboxes at that point. Ties go to the earlier group.
    pub fn serve(&mut self, groups: &[QueueGroup<'a>]) -> Vec<u32> {
        let mut served = vec![0; groups.len()];
        loop {
            let ready = groups.iter().enumerate().filter_map(|(index, group)| {
                let backend = group.backends.iter().find(|backend| self.has_room_on(backend))?;
                (served[index] < group.length && self.has_room_for(group.key))
                    .then_some((index, group.key, backend))
            });
            let Some((index, key, backend)) = ready.min_by_key(|(_, key, _)| self.held_by(*key))
            else {
                return served;
            };
            served[index] += 1;
            self.take(backend, 1);
            *self.held.entry(key).or_default() += 1;
        }
    }

    fn held_by(&self, key: Option<&str>) -> u32 {
        self.held.get(&key).copied().unwrap_or_default()
    }

    fn take(&mut self, backend: &str, count: u32) {
        if let Some(free) = self.free.get_mut(backend) {
            *free = free.saturating_sub(count);
        }
    }
}

/// The groups of queued starts, in no particular order.
pub fn queue_groups(tallies: &[Tally]) -> Vec<QueueGroup<'_>> {
    let queued = tallies.iter().filter(|tally| tally.state == State::Queued);
    queued
        .map(|it| QueueGroup {
            key: it.owner.as_deref(),
            backends: &it.waits_for,
            length: it.count,
        })
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tally(key: &str, state: State, backends: &[&str], count: u32) -> Tally {
        let waits_for = Vec::from_iter(backends.iter().map(ToString::to_string));
        Tally {
            owner: Some(key.into()),
            backend: waits_for[0].clone(),
            state,
            pool: None,
            waits_for,
            count,
        }
    }

    fn serve(caps: &[(&str, u32)], limits: serde_json::Value, tallies: &[Tally]) -> Vec<u32> {
        let keys = serde_json::from_value(limits).unwrap();
        let backends = caps.iter().map(|(name, cap)| (name.to_string(), *cap)).collect();
        Caps { keys, backends }.capacity(tallies).serve(&queue_groups(tallies))
    }

    #[test]
    fn room_evens_out_what_keys_hold() {
        let tallies = [
            tally("big", State::Running, &["a"], 4),
            tally("big", State::Queued, &["a"], 100),
            tally("small", State::Queued, &["a"], 100),
            tally("tiny", State::Queued, &["a"], 1),
        ];
        assert_eq!(serve(&[("a", 11)], serde_json::json!({}), &tallies), [1, 5, 1]);
    }

    #[test]
    fn nobody_waits_behind_a_line_that_cannot_move() {
        let tallies = [
            tally("x", State::Stopped, &["a"], 1),
            tally("x", State::Queued, &["a"], 5),
            tally("x", State::Queued, &["a", "b"], 5),
            tally("y", State::Queued, &["a", "b"], 9),
        ];
        let limits = serde_json::json!({"*": {"max_sandboxes": 2}, "y": {"max_sandboxes": 7}});
        assert_eq!(serve(&[("a", 1)], limits, &tallies), [0, 2, 7]);
    }
}
