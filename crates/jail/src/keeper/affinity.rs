//! The CPUs that a sandbox sees.
//!
//! Pinning sandboxes to cores would make two busy sandboxes share a core while other cores idle. So
//! each visible CPU stands for several real cores. With two visible CPUs, CPU 0 is every even core
//! and CPU 1 is every odd core.

use rustix::thread::CpuSet;

pub(super) struct VisibleCpus {
    /// The machine's cores that the gateway may use.
    real: Vec<usize>,
    pub count: usize,
}

impl VisibleCpus {
    pub(super) fn new(real: &CpuSet, wanted: usize) -> Self {
        let real = Vec::from_iter((0..CpuSet::MAX_CPU).filter(|cpu| real.is_set(*cpu)));
        Self { count: wanted.min(real.len()).max(1), real }
    }

    /// Returns a mask with one bit for each visible CPU, in the format of the affinity system
    /// calls.
    pub(super) fn mask_of(&self, allowed: &CpuSet) -> Vec<u8> {
        let mut mask = vec![0; self.count.div_ceil(8)];
        for (visible, _) in self.pairs().filter(|(_, real)| allowed.is_set(*real)) {
            mask[visible / 8] |= 1 << (visible % 8);
        }
        mask
    }

    pub(super) fn real_cpus_of(&self, mask: &[u8]) -> CpuSet {
        let wanted =
            |cpu: usize| mask.get(cpu / 8).is_some_and(|byte| byte & (1 << (cpu % 8)) != 0);
        // `sched_getcpu` returns the real number of a core, and programs pin themselves to that
        // number.
        let named = self.pairs().filter(|(_, real)| *real >= self.count && wanted(*real));
        let named = Vec::from_iter(named.map(|(visible, _)| visible));
        let wanted = |cpu| wanted(cpu) || named.contains(&cpu);
        let mut allowed = CpuSet::new();
        self.pairs()
            .filter(|(visible, _)| wanted(*visible))
            .for_each(|(_, real)| allowed.set(real));
        allowed
    }

    fn pairs(&self) -> impl Iterator<Item = (usize, usize)> {
        (0..self.count).cycle().zip(self.real.iter().copied())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn set_of(cpus: impl IntoIterator<Item = usize>) -> CpuSet {
        let mut set = CpuSet::new();
        cpus.into_iter().for_each(|cpu| set.set(cpu));
        set
    }

    #[test]
    fn every_mask_reads_back_as_it_was_set_and_the_full_one_has_all_cores() {
        let real = set_of((3..192).step_by(2));
        for count in 1..=9 {
            let cpus = VisibleCpus::new(&real, count);
            for bits in 1..1u16 << count {
                let mask = &bits.to_le_bytes()[..count.div_ceil(8)];
                assert_eq!(cpus.mask_of(&cpus.real_cpus_of(mask)), mask);
            }
            assert!(cpus.real_cpus_of(&[0xff; 8]) == real);
        }
    }

    #[test]
    fn a_sandbox_sees_no_more_cpus_than_there_are() {
        let cpus = VisibleCpus::new(&set_of([4, 5]), 16);
        assert_eq!(cpus.mask_of(&set_of(0..64)), [0b11]);
        assert_eq!(cpus.real_cpus_of(&[0b100]).count(), 0);
        assert!(cpus.real_cpus_of(&[1 << 5]) == set_of([5]));
    }
}
