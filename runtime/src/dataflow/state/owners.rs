//! The items of maps and lists, by the key that owns them. All items of one key are one record, so
//! they are in memory together or not at all.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::RangeBounds;

use super::directory::Slot;
use super::order::within;
use super::selection::Wanted;
use super::table::{CLEAN, Eviction, Index, Table};
use crate::base::data::{Data, Key, key_group};
use crate::base::disk_wait::{Awaited, DiskWait};

pub(super) type ItemTable<K, I, V> = Table<(K, I), V, ByOwner<K, I>>;

/// An owner of more items stays for so many lookups after its last, even over the budget. Otherwise
/// a busy one would be written and read whole for every stride.
const MANY_ITEMS: usize = 256;
const STAY_LOOKUPS: u64 = 64;

struct Items<I> {
    slots: BTreeMap<I, Slot>,
    /// Whether one was deleted since its record was read.
    has_lost: bool,
    /// How many lookups the table had had at its last.
    looked_up: u64,
}

pub(crate) struct ByOwner<K, I> {
    owners: HashMap<K, Items<I>, foldhash::fast::RandomState>,
    /// Once there are records: the owners that have lost their last item. Each stays until its
    /// record is deleted.
    emptied: Option<Vec<K>>,
    /// From the first scan on, while all are in memory: the owners in order.
    sorted: Option<BTreeMap<K, ()>>,
}

impl<K, I> Default for ByOwner<K, I> {
    fn default() -> Self {
        Self { owners: HashMap::default(), emptied: None, sorted: None }
    }
}

impl<K: Key, I: Key, V: Data> ItemTable<K, I, V> {
    /// The items of `owner`, in order, once they are loaded.
    pub(super) fn slots_of(&self, owner: &K) -> Option<&BTreeMap<I, Slot>> {
        self.index.owners.get(owner).map(|items| &items.slots).filter(|slots| !slots.is_empty())
    }

    #[inline]
    pub(super) fn load_owner(&mut self, owner: &K) {
        let Some(cache) = &mut self.cache else { return };
        cache.usage.lookups += 1;
        let lookups = cache.usage.lookups;
        if let Some(items) = self.index.owners.get_mut(owner) {
            items.looked_up = lookups;
            if let Some(first) = items.slots.values().next() {
                cache.note_use(first.0 as usize);
            }
            return;
        }
        if cache.is_on_disk {
            cache.usage.misses += 1;
            for (item, value) in
                cache.disk.get::<Vec<(I, V)>>(cache.table, owner).unwrap_or_default()
            {
                self.admit(&(owner.clone(), item), value);
            }
            if let Some(items) = self.index.owners.get_mut(owner) {
                items.looked_up = lookups;
            }
        }
    }

    /// The first `limit` owners that are wanted, in order.
    pub(super) fn first_owners(&mut self, (range, group): &Wanted<K>, limit: usize) -> Vec<K> {
        let is_wanted = |owner: &K| *group == 0 || *group <= key_group(owner);
        if self.on_disk().is_none() {
            let ByOwner { owners, sorted, .. } = &mut self.index;
            let sorted =
                sorted.get_or_insert_with(|| owners.keys().map(|it| (it.clone(), ())).collect());
            let found = within(sorted, range.clone()).map(|(owner, ())| owner);
            return found.filter(|owner| is_wanted(owner)).take(limit).cloned().collect();
        }
        self.index.sorted = None;
        let mut first = BTreeSet::new();
        DiskWait::during(Awaited::Disk, || {
            self.each_row(|(owner, _), _| {
                let is_early = first.len() < limit || first.last().is_some_and(|last| owner < last);
                if is_early && range.contains(owner) && is_wanted(owner) && !first.contains(owner) {
                    first.insert(owner.clone());
                    if first.len() > limit {
                        first.pop_last();
                    }
                }
            });
        });
        first.into_iter().collect()
    }

    fn items_held(&self, owner: &K) -> impl Iterator<Item = (&I, &V)> {
        self.slots_of(owner)
            .into_iter()
            .flatten()
            .filter_map(|(item, &slot)| Some((item, self.at(slot)?)))
    }

    fn evict_owner(&mut self, owner: &K, out: &mut Eviction<(K, I), V>) {
        let (Some(items), Some(cache)) = (self.index.owners.get(owner), &self.cache) else {
            return;
        };
        let is_in_use =
            items.slots.len() > MANY_ITEMS && cache.usage.lookups - items.looked_up < STAY_LOOKUPS;
        if is_in_use || !items.slots.values().all(|&slot| self.may_leave(slot)) {
            return;
        }
        if items.has_lost
            || items.slots.values().any(|slot| self.rows[slot.0 as usize].stamp != CLEAN)
        {
            let record = Some(Vec::from_iter(self.items_held(owner))).filter(|it| !it.is_empty());
            out.records.extend(cache.disk.change(cache.table, owner, record.as_ref()));
        }
        let slots =
            self.index.owners.remove(owner).into_iter().flat_map(|items| items.slots.into_values());
        for slot in slots {
            self.unload(slot, out);
        }
    }

    fn evict_emptied(&mut self, out: &mut Eviction<(K, I), V>) {
        self.index.sorted = None;
        for owner in self.index.emptied.replace(Vec::new()).unwrap_or_default() {
            if self.slots_of(&owner).is_none() {
                self.evict_owner(&owner, out);
            }
        }
    }
}

impl<K: Key, I: Key> Index<(K, I)> for ByOwner<K, I> {
    const SPILLS: bool = true;
    /// An owner of one item has a whole node of a tree.
    const ROW_BYTES: usize = size_of::<(K, Items<I>)>() + 6 * size_of::<(I, Slot)>();

    fn add(&mut self, (owner, item): &(K, I), slot: Slot) {
        if let Some(items) = self.owners.get_mut(owner) {
            items.slots.insert(item.clone(), slot);
        } else {
            if let Some(sorted) = &mut self.sorted {
                sorted.insert(owner.clone(), ());
            }
            let slots = BTreeMap::from([(item.clone(), slot)]);
            self.owners.insert(owner.clone(), Items { slots, has_lost: false, looked_up: 0 });
        }
    }

    fn remove(&mut self, (owner, item): &(K, I)) {
        let Some(items) = self.owners.get_mut(owner) else { return };
        items.slots.remove(item);
        items.has_lost = true;
        match &mut self.emptied {
            _ if !items.slots.is_empty() => {}
            Some(emptied) => emptied.push(owner.clone()),
            None => {
                self.owners.remove(owner);
                if let Some(sorted) = &mut self.sorted {
                    sorted.remove(owner);
                }
            }
        }
    }

    fn prepare<V: Data>(table: &mut ItemTable<K, I, V>, key: &(K, I)) {
        table.load_owner(&key.0);
    }

    fn fetch<V: Data>(table: &mut ItemTable<K, I, V>, key: &(K, I)) {
        table.load_owner(&key.0);
    }

    fn evict<V: Data>(table: &mut ItemTable<K, I, V>, rows: usize, out: &mut Eviction<(K, I), V>) {
        table.evict_emptied(out);
        let target = table.slots_in_use().saturating_sub(rows);
        let mut whole_rounds = 0;
        // Its first item stands for an owner, and has its mark of use.
        for _ in 0..2 * table.rows.len().div_ceil(rows.max(1)) {
            let victims =
                if table.slots_in_use() > target { table.victims(rows) } else { Vec::new() };
            // With fewer than it asked for, the hand has passed every row. Twice is enough to clear all marks.
            whole_rounds += usize::from(victims.len() < rows);
            if victims.is_empty() || whole_rounds > 2 {
                return;
            }
            for slot in victims {
                let (owner, _) = &table.rows[slot.0 as usize].key;
                let is_first =
                    table.slots_of(owner).and_then(|it| it.values().next()) == Some(&slot);
                if is_first && table.slots_in_use() > target {
                    table.evict_owner(&owner.clone(), out);
                }
            }
        }
    }

    fn evict_tombstone<V: Data>(
        table: &mut ItemTable<K, I, V>,
        slot: Slot,
        out: &mut Eviction<(K, I), V>,
    ) {
        table.evict_emptied(out);
        table.unload(slot, out);
    }

    fn scan_disk<V: Data>(
        table: &ItemTable<K, I, V>,
        from: &mut Vec<u8>,
        most: usize,
        held_too: bool,
    ) -> Option<Vec<((K, I), V)>> {
        let (cache, mut rows) = (table.on_disk()?, Vec::new());
        let records = cache.disk.scan::<K, Vec<(I, V)>>(cache.table, from, most);
        for (owner, stored) in Some(records).filter(|it| !it.is_empty())? {
            let row = |(item, value)| ((owner.clone(), item), value);
            if !table.index.owners.contains_key(&owner) {
                rows.extend(stored.into_iter().map(row));
            } else if held_too {
                rows.extend(
                    table
                        .items_held(&owner)
                        .map(|(item, value)| row((item.clone(), value.clone()))),
                );
            }
        }
        Some(rows)
    }
}
