//! From a key's hash to its row's slot.
//!
//! This is not hashbrown because a lookup has to be prefetched, and that needs the address of its
//! cell. A cell keeps its hash, so growing reads no row.
//!
//! - No empty cell lies between a cell and its home, and every shard has an empty cell.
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

/// Its low bits pick a shard, and its high bits a cell.
pub(super) type KeyHash = NonZeroU32;

type Cell = Option<(KeyHash, Slot)>;

/// One cache line of cells. A key's home is the first cell of a bucket, so nearly every key is
/// found in one line, and without a branch.
#[derive(Clone, Copy, Default)]
#[repr(align(64))]
struct Bucket {
    hashes: [u32; WIDTH],
    slots: [u32; WIDTH],
}

struct Shard {
    buckets: Box<[Bucket]>,
    taken: usize,
}

impl Shard {
    fn new(buckets: usize) -> Self {
        Self { buckets: vec![Bucket::default(); buckets].into(), taken: 0 }
    }

    #[inline]
    fn get(&self, at: usize) -> Cell {
        let bucket = &self.buckets[at / WIDTH];
        Some((KeyHash::new(bucket.hashes[at % WIDTH])?, Slot(bucket.slots[at % WIDTH])))
    }

    fn replace(&mut self, at: usize, cell: Cell) -> Cell {
        let (old, bucket) = (self.get(at), &mut self.buckets[at / WIDTH]);
        (bucket.hashes[at % WIDTH], bucket.slots[at % WIDTH]) =
            cell.map_or((0, 0), |(hash, slot)| (hash.get(), slot.0));
        old
    }

    fn into_cells(self) -> impl Iterator<Item = (KeyHash, Slot)> {
        (0..self.buckets.len() * WIDTH).filter_map(move |at| self.get(at))
    }

    #[inline]
    fn home(&self, hash: KeyHash) -> usize {
        ((u64::from(hash.get()) * self.buckets.len() as u64) >> 32) as usize
    }

    #[inline]
    fn after(&self, at: usize) -> usize {
        if at + 1 == self.buckets.len() * WIDTH { 0 } else { at + 1 }
    }

    /// The first cell from the home of `hash` on that matches, or else is empty.
    #[inline]
    fn probe(&self, hash: KeyHash, matches: impl Fn(Slot) -> bool) -> usize {
        let mut at = self.home(hash) * WIDTH;
        while self.get(at).is_some_and(|(found, slot)| found != hash || !matches(slot)) {
            at = self.after(at);
        }
        at
    }

    fn put(&mut self, (hash, slot): (KeyHash, Slot)) {
        // Past three quarters, many keys miss their bucket.
        if 4 * self.taken >= 3 * WIDTH * self.buckets.len() {
            let old = std::mem::replace(self, Self::new(2 * self.buckets.len()));
            for cell in old.into_cells() {
                self.put(cell);
            }
        }
        self.replace(self.probe(hash, |_| false), Some((hash, slot)));
        self.taken += 1;
    }

    fn remove(&mut self, hash: KeyHash, slot: Slot) -> bool {
        let mut hole = self.probe(hash, |found| found == slot);
        if self.replace(hole, None).is_none() {
            return false;
        }
        self.taken -= 1;
        let mut at = self.after(hole);
        while let Some((hash, _)) = self.get(at) {
            let behind = |from: usize| at.wrapping_sub(from);
            if behind(hole) <= behind(self.home(hash) * WIDTH) {
                let moved = self.replace(at, None);
                self.replace(std::mem::replace(&mut hole, at), moved);
            }
            at = self.after(at);
        }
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
        shard.get(shard.probe(hash, matches)).map(|(_, slot)| slot)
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
