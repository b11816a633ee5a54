//! An async mutex for each key, created on demand.

use std::{
    collections::HashMap,
    hash::Hash,
    sync::{Arc, Weak},
};

use tokio::sync::{Mutex, OwnedMutexGuard};

/// A table with fewer entries than this is not worth pruning.
const MIN_PRUNE_LEN: usize = 32;

/// Lets one task at a time hold each key. Tasks that lock different keys do not wait for each other.
pub struct KeyedMutex<K>(parking_lot::Mutex<Table<K>>);

struct Table<K> {
    mutexes: HashMap<K, Weak<Mutex<()>>>,
    /// The number of entries at which the unused ones are next removed.
    prune_at: usize,
}

impl<K> Default for KeyedMutex<K> {
    fn default() -> Self {
        Self(Table { mutexes: HashMap::new(), prune_at: MIN_PRUNE_LEN }.into())
    }
}

impl<K: Eq + Hash> KeyedMutex<K> {
    /// Waits until no other task holds `key`. Tasks get the key in the order in which they asked.
    pub async fn lock(&self, key: K) -> OwnedMutexGuard<()> {
        let mutex = self.0.lock().mutex_for(key);
        mutex.lock_owned().await
    }
}

impl<K: Eq + Hash> Table<K> {
    fn mutex_for(&mut self, key: K) -> Arc<Mutex<()>> {
        // Pruning only after the table has doubled keeps the amortised cost of a call constant.
        if self.mutexes.len() >= self.prune_at {
            self.mutexes.retain(|_, mutex| mutex.strong_count() > 0);
            self.prune_at = (2 * self.mutexes.len()).max(MIN_PRUNE_LEN);
            // `retain` takes time in proportion to the capacity, which a past burst may have raised.
            self.mutexes.shrink_to(self.prune_at);
        }
        let entry = self.mutexes.entry(key).or_default();
        let mutex = entry.upgrade().unwrap_or_default();
        *entry = Arc::downgrade(&mutex);
        mutex
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn unused_keys_are_pruned_and_a_held_key_stays_locked() {
        let mutex = KeyedMutex::default();
        let guard = mutex.lock(0).now_or_never().unwrap();
        for key in 1..1000 {
            assert!(mutex.lock(key).now_or_never().is_some());
        }
        assert!(mutex.0.lock().mutexes.len() <= MIN_PRUNE_LEN);
        assert!(mutex.lock(0).now_or_never().is_none());
        drop(guard);
        assert!(mutex.lock(0).now_or_never().is_some());
    }
}
