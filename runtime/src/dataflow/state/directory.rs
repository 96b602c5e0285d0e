//! From a key's hash to its row's slot.
//!
//! This is not hashbrown because a lookup has to be prefetched, and that needs the address of its
//! cell. A cell keeps its hash, so growing reads no row.
//!
//! - The buckets from a key's home up to its own are full, and every shard has one that is not.
//! - A large directory is in shards that grow at different times, so that no step takes long.

use std::num::NonZeroU32;

use prefetch_index::prefetch_index;

const SHARDS: usize = 256;
/// With this many keys, the one shard is split.
const SPLIT_AT: usize = 1 << 17;
/// The cells in a bucket.
const WIDTH: usize = 8;

/// Where a row is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Slot(pub(super) u32);

/// Its low bits pick a shard, and its high bits a bucket.
pub(super) type KeyHash = NonZeroU32;

/// One cache line of cells, which are searched all at once. An empty one has the hash 0.
#[derive(Clone, Copy, Default)]
#[repr(align(64))]
struct Bucket {
    hashes: [u32; WIDTH],
    slots: [u32; WIDTH],
}

impl Bucket {
    #[inline(always)]
    fn cells_with(&self, hash: u32) -> impl Iterator<Item = usize> + use<> {
        let bit = |cell: usize| u32::from(self.hashes[cell] == hash) << cell;
        let mut cells = (0..WIDTH).map(bit).fold(0, |all, bit| all | bit);
        std::iter::from_fn(move || {
            let first = NonZeroU32::new(cells)?.trailing_zeros();
            cells &= cells - 1;
            Some(first as usize % WIDTH)
        })
    }

    #[inline(always)]
    fn is_full(&self) -> bool {
        self.cells_with(0).next().is_none()
    }

    fn get(&self, cell: usize) -> Option<(KeyHash, Slot)> {
        Some((KeyHash::new(self.hashes[cell])?, Slot(self.slots[cell])))
    }

    fn set(&mut self, cell: usize, to: Option<(KeyHash, Slot)>) {
        (self.hashes[cell], self.slots[cell]) =
            to.map_or((0, 0), |(hash, slot)| (hash.get(), slot.0));
    }
}

struct Shard {
    buckets: Box<[Bucket]>,
    taken: usize,
}

impl Shard {
    fn new(buckets: usize) -> Self {
        Self { buckets: vec![Bucket::default(); buckets].into(), taken: 0 }
    }

    fn into_cells(self) -> impl Iterator<Item = (KeyHash, Slot)> {
        self.buckets.into_iter().flat_map(|it| (0..WIDTH).filter_map(move |cell| it.get(cell)))
    }

    #[inline]
    fn home(&self, hash: KeyHash) -> usize {
        ((u64::from(hash.get()) * self.buckets.len() as u64) >> 32) as usize
    }

    #[inline]
    fn after(&self, at: usize) -> usize {
        if at + 1 == self.buckets.len() { 0 } else { at + 1 }
    }

    /// The bucket and the cell that have `hash`, and a slot that matches.
    #[inline]
    fn probe(&self, hash: KeyHash, matches: impl Fn(Slot) -> bool) -> Option<(usize, usize)> {
        let mut at = self.home(hash);
        loop {
            let bucket = &self.buckets[at];
            match bucket.cells_with(hash.get()).find(|&cell| matches(Slot(bucket.slots[cell]))) {
                Some(cell) => return Some((at, cell)),
                None if bucket.is_full() => at = self.after(at),
                None => return None,
            }
        }
    }

    fn put(&mut self, (hash, slot): (KeyHash, Slot)) {
        // Past three quarters, many keys miss their bucket.
        if 4 * self.taken >= 3 * WIDTH * self.buckets.len() {
            let old = std::mem::replace(self, Self::new(2 * self.buckets.len()));
            for cell in old.into_cells() {
                self.put(cell);
            }
        }
        self.taken += 1;
        let mut at = self.home(hash);
        loop {
            match self.buckets[at].cells_with(0).next() {
                Some(cell) => return self.buckets[at].set(cell, Some((hash, slot))),
                None => at = self.after(at),
            }
        }
    }

    /// A hole in a full bucket is filled with a key that had to pass it.
    fn remove(&mut self, hash: KeyHash, slot: Slot) -> bool {
        let Some((mut hole, mut cell)) = self.probe(hash, |found| found == slot) else {
            return false;
        };
        let mut at = hole;
        while self.buckets[at].is_full() {
            at = self.after(at);
            let (bucket, behind) = (self.buckets[at], |from: usize| at.wrapping_sub(from));
            let has_passed = |(hash, _)| behind(hole) <= behind(self.home(hash));
            if let Some(moved) = (0..WIDTH).find(|&it| bucket.get(it).is_some_and(has_passed)) {
                self.buckets[hole].set(cell, bucket.get(moved));
                (hole, cell) = (at, moved);
            }
        }
        self.buckets[hole].set(cell, None);
        self.taken -= 1;
        true
    }
}

pub(super) struct Directory {
    /// One, or [`SHARDS`].
    shards: Vec<Shard>,
}

impl Directory {
    pub(super) fn new() -> Self {
        Self { shards: vec![Shard::new(1)] }
    }

    #[inline]
    fn shard_of(&self, hash: KeyHash) -> usize {
        hash.get() as usize & (self.shards.len() - 1)
    }

    /// Starts to load what [`Self::find`] will read.
    #[inline]
    pub(super) fn prefetch(&self, hash: KeyHash) {
        let shard = &self.shards[self.shard_of(hash)];
        prefetch_index(&shard.buckets, shard.home(hash));
    }

    #[inline]
    pub(super) fn find(&self, hash: KeyHash, matches: impl Fn(Slot) -> bool) -> Option<Slot> {
        let shard = &self.shards[self.shard_of(hash)];
        shard.probe(hash, matches).map(|(at, cell)| Slot(shard.buckets[at].slots[cell]))
    }

    /// Most likely the slot of the key with this hash, if it has one. It may be any number.
    #[inline(always)]
    pub(super) fn guess(&self, hash: KeyHash) -> Slot {
        let shard = &self.shards[self.shard_of(hash)];
        let Bucket { hashes, slots } = &shard.buckets[shard.home(hash)];
        let pick = |cell: usize| slots[cell] & u32::from(hashes[cell] == hash.get()).wrapping_neg();
        match (0..WIDTH).map(pick).fold(0, |any, slot| any | slot) {
            0 => self.search(hash),
            slot => Slot(slot),
        }
    }

    #[cold]
    fn search(&self, hash: KeyHash) -> Slot {
        self.find(hash, |_| true).unwrap_or_default()
    }

    pub(super) fn insert(&mut self, hash: KeyHash, slot: Slot) {
        if let [only] = &mut self.shards[..]
            && only.taken >= SPLIT_AT
        {
            let old = std::mem::replace(only, Shard::new(1));
            // Of one size, they would all grow at the same moment.
            self.shards = (0..SHARDS).map(|shard| Shard::new(128 + shard / 2)).collect();
            for (hash, slot) in old.into_cells() {
                self.insert(hash, slot);
            }
        }
        let shard = self.shard_of(hash);
        self.shards[shard].put((hash, slot));
    }

    /// Returns whether it was there.
    pub(super) fn remove(&mut self, hash: KeyHash, slot: Slot) -> bool {
        let shard = self.shard_of(hash);
        self.shards[shard].remove(hash, slot)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_finds_what_it_holds_through_collisions_removals_and_a_split() {
        for seed in 0..12 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut directory, mut held) = (Directory::new(), Vec::new());
            // The fewer distinct hashes, the longer the runs, which also wrap round the end.
            let small = [(200, u32::MAX - 9), (900, 7 << 29), (5000, 1)][seed as usize % 3];
            let (steps, lowest) = if seed == 0 { (300_000, 1) } else { small };
            for slot in (0..steps).map(Slot) {
                let hash = KeyHash::new(random.u32(lowest..)).unwrap();
                directory.insert(hash, slot);
                held.push((hash, slot));
                if random.bool() {
                    let (hash, slot) = held.swap_remove(random.usize(..held.len()));
                    assert!(directory.remove(hash, slot), "seed {seed}");
                    assert!(!directory.remove(hash, slot), "seed {seed}");
                }
            }
            assert_eq!(directory.shards.len() > 1, held.len() > SPLIT_AT);
            assert_eq!(directory.shards.iter().map(|it| it.taken).sum::<usize>(), held.len());
            for (hash, slot) in held {
                assert_eq!(directory.find(hash, |found| found == slot), Some(slot), "seed {seed}");
            }
        }
    }
}
