//! The items of maps and lists, by the key that owns them.
//!
//! The items of a small owner come from the disk together. A large one has its first item in memory, and whatever was used lately.

use std::cell::Cell;
use std::cmp::Ordering;
use std::collections::{BTreeMap, HashMap};
use std::ops::Bound::{self, Included, Unbounded};
use std::ops::RangeBounds;

use standfast_replication::{Bug, Probe};

use super::directory::Slot;
use super::fetching::{interleave, place_in};
use super::order::within;
use super::owner::Owner;
use super::paging::Wanted;
use super::runs::hash_of;
use super::table::{Index, Table};
use crate::base::data::{Data, Key, key_group};

pub(super) type ItemTable<K, I, V> = Table<(Owner<K>, I), V, ByOwner<K, I>>;

/// Beyond so many littered owners, those without items are forgotten.
const MOST_LITTERED: usize = 1024;

/// An owner's items are put in order once so many wait for that, so that doing it never takes long.
const MOST_UNSORTED: usize = 256;
/// Among so few, one is found sooner than they are sorted.
const FEW_UNSORTED: usize = 8;

/// What is known of those items of an owner that are only on the disk.
pub(super) struct Absent<I> {
    /// None lies outside this.
    pub(super) range: (Bound<I>, Bound<I>),
    /// Whether there were too many to load them all.
    is_large: bool,
    pub(super) count: Cell<Option<usize>>,
    /// How many were read in passing, since some were last loaded.
    pub(super) read: Cell<usize>,
}

impl<I: Key> Absent<I> {
    fn new(range: (Bound<I>, Bound<I>), count: Option<usize>) -> Box<Self> {
        Box::new(Self { range, is_large: false, count: count.into(), read: 0.into() })
    }

    /// Whether a walk from this end comes to `item` before any that is absent.
    pub(super) fn follows(&self, item: &I, is_backward: bool) -> bool {
        place_in(&self.range, item) == if is_backward { Ordering::Greater } else { Ordering::Less }
    }
}

pub(super) struct Items<I> {
    pub(super) slots: BTreeMap<I, Slot>,
    /// Those that came since the last reader. A standby has no reader, and a set seldom has one.
    unsorted: Vec<(I, Slot)>,
    pub(super) absent: Option<Box<Absent<I>>>,
    /// Whether it has many deleted items on the disk. It is then known even while it has no item, or each load would pass over those again.
    is_littered: bool,
}

impl<I: Key> Items<I> {
    fn is_empty(&self) -> bool {
        self.slots.is_empty() && self.unsorted.is_empty()
    }

    fn sort(&mut self) {
        let mut items = std::mem::take(&mut self.unsorted);
        if self.slots.is_empty() {
            self.slots = items.into_iter().collect();
        } else {
            items.sort_unstable_by(|a, b| a.0.cmp(&b.0));
            self.slots.extend(items);
        }
    }

    fn remove(&mut self, item: &I) {
        if self.unsorted.len() > FEW_UNSORTED {
            self.sort();
        }
        match self.unsorted.iter().position(|(unsorted, _)| unsorted == item) {
            Some(place) => drop(self.unsorted.swap_remove(place)),
            None => drop(self.slots.remove(item)),
        }
    }

    /// Notes that `item` may now be only on the disk.
    fn widen(&mut self, item: &I) -> &mut Absent<I> {
        let only = || Absent::new((Included(item.clone()), Included(item.clone())), Some(0));
        let absent = self.absent.get_or_insert_with(only);
        match place_in(&absent.range, item) {
            Ordering::Less => absent.range.0 = Included(item.clone()),
            Ordering::Greater => absent.range.1 = Included(item.clone()),
            Ordering::Equal => {}
        }
        absent
    }

    /// Whether its first item, or its last, is in memory.
    fn has_end(&self, is_backward: bool) -> bool {
        let end =
            if is_backward { self.slots.last_key_value() } else { self.slots.first_key_value() };
        let Some(absent) = &self.absent else { return true };
        end.is_some_and(|(item, _)| absent.follows(item, is_backward))
    }
}

pub(crate) struct ByOwner<K, I> {
    /// Those that have items in memory. All items of any other may be on the disk.
    owners: HashMap<Owner<K>, Items<I>, foldhash::fast::RandomState>,
    /// Whether any owner has ever had items that were not sorted.
    is_lazy: bool,
    is_on_disk: bool,
    littered: Vec<K>,
    /// From the first scan on: those owners in order.
    sorted: Option<BTreeMap<K, ()>>,
}

impl<K, I> Default for ByOwner<K, I> {
    fn default() -> Self {
        Self {
            owners: HashMap::default(),
            is_lazy: false,
            is_on_disk: false,
            littered: Vec::new(),
            sorted: None,
        }
    }
}

impl<K: Key, I: Key> ByOwner<K, I> {
    /// The copy of `owner` that its items have.
    #[inline]
    pub(super) fn share(&self, owner: &K) -> Owner<K> {
        let known = std::mem::needs_drop::<K>().then(|| self.owners.get_key_value(owner));
        known.flatten().map_or_else(|| Owner::new(owner), |(known, _)| known.clone())
    }

    /// Puts all that `owner` has in memory into its `slots`.
    #[inline]
    fn sort(&mut self, owner: &K) {
        if self.is_lazy
            && let Some(items) = self.owners.get_mut(owner).filter(|it| !it.unsorted.is_empty())
        {
            items.sort();
        }
    }

    fn enter(&mut self, owner: &Owner<K>) -> &mut Items<I> {
        if let Some(sorted) = &mut self.sorted {
            sorted.insert(K::clone(owner), ());
        }
        let absent = self.is_on_disk.then(|| Absent::new((Unbounded, Unbounded), None));
        let items =
            Items { slots: BTreeMap::new(), unsorted: Vec::new(), absent, is_littered: false };
        self.owners.entry(owner.clone()).or_insert(items)
    }

    fn note_litter(&mut self, owner: &K) {
        if self.littered.len() >= MOST_LITTERED {
            for old in std::mem::take(&mut self.littered) {
                match self.owners.get_mut(&old) {
                    Some(items) if items.is_empty() => self.forget(&old),
                    Some(items) => items.is_littered = false,
                    None => {}
                }
            }
        }
        if !std::mem::replace(&mut self.enter(&Owner::new(owner)).is_littered, true) {
            self.littered.push(owner.clone());
        }
    }

    fn forget(&mut self, owner: &K) {
        self.owners.remove(owner);
        if let Some(sorted) = &mut self.sorted {
            sorted.remove(owner);
        }
    }
}

impl<K: Key, I: Key, V: Data> ItemTable<K, I, V> {
    /// After [`Self::load_owner`], they are sorted, and its first item is among them.
    pub(super) fn items_of(&self, owner: &K) -> Option<&Items<I>> {
        self.index.owners.get(owner)
    }

    /// The items of `owner` that are only on the disk, as far as `place` puts them in its range.
    pub(super) fn stored_items(
        &self,
        owner: &K,
        place: impl Fn(&I) -> Ordering,
        is_backward: bool,
    ) -> impl Iterator<Item = ((Owner<K>, I), V)> {
        let place = move |(its, item): &(Owner<K>, I)| K::cmp(its, owner).then_with(|| place(item));
        self.stored(place, is_backward, Some(hash_of(owner)))
    }

    /// Loads the items of `owner`, or if they are many, at least the first.
    #[inline]
    pub(super) fn load_owner(&mut self, owner: &K) {
        self.index.sort(owner);
        if self.is_on_disk {
            self.load_end(owner, false);
        }
    }

    /// Has the first or the last item of `owner` in memory.
    pub(super) fn load_end(&mut self, owner: &K, is_backward: bool) {
        let Some(cache) = self.cache.as_mut().filter(|_| self.is_on_disk) else { return };
        self.lent.take();
        cache.usage.lookups += 1;
        let (mut range, mut read) = ((Unbounded, Unbounded), 0);
        if let Some(items) = self.index.owners.get(owner) {
            if let Some(first) = items.slots.values().next() {
                cache.note_use(first.0 as usize);
            }
            let Some(absent) = &items.absent else { return };
            // An owner whose items are read again and again comes back bit by bit.
            read = absent.read.take();
            if absent.is_large && read == 0 && items.has_end(is_backward) {
                return;
            }
            range = absent.range.clone();
        }
        cache.usage.misses += 1;
        let (few, passed) = (cache.disk.sizes.rows, Cell::new(0));
        let place = |item: &I| {
            passed.update(|passed| passed + 1);
            place_in(&range, item)
        };
        let (rows, next) = self.first_few(self.stored_items(owner, place, is_backward), read);
        if passed.get() > rows.len() + few {
            self.index.note_litter(owner);
        }
        for (key, value) in rows {
            self.admit(&key, value);
        }
        let Some(items) = self.index.owners.get_mut(owner) else { return };
        match (&mut items.absent, next) {
            (Some(absent), Some((_, item))) if !Bug::LoseSpilledItems.is_planted() => {
                Probe::OwnerLoadedInPart.hit();
                let (start, end) = &mut absent.range;
                (*if is_backward { end } else { start }, absent.is_large) = (Included(item), true);
            }
            _ if items.slots.is_empty() && !items.is_littered => self.index.forget(owner),
            (absent, _) => *absent = None,
        }
    }

    /// Loads one item, if there is such.
    #[inline]
    pub(super) fn load_item(&mut self, owner: &K, item: &I) {
        let absent = || self.items_of(owner)?.absent.as_ref();
        if self.is_on_disk && absent().is_some_and(|absent| absent.range.contains(item)) {
            self.lent.take();
            self.fetch(&(self.index.share(owner), item.clone()));
        }
    }

    /// The first `limit` owners that are wanted, in order.
    pub(super) fn first_owners(&mut self, (range, group): &Wanted<K>, limit: usize) -> Vec<K> {
        let ByOwner { owners, sorted, .. } = &mut self.index;
        sorted.get_or_insert_with(|| owners.keys().map(|it| (K::clone(it), ())).collect());
        let has_slots = |owner: &&K| self.items_of(owner).is_some_and(|it| !it.is_empty());
        let held = self.index.sorted.iter().flat_map(|sorted| within(sorted, range.clone()));
        let held = held.map(|(owner, ())| owner).filter(has_slots).cloned();
        let stored = self.stored_owners(range.clone()).filter(|owner| !has_slots(&owner));
        let is_wanted = |owner: &K| *group == 0 || *group <= key_group(owner);
        interleave(held, stored, K::lt).filter(is_wanted).take(limit).collect()
    }

    /// Those within `range` that have items only on the disk. It leaps over the items of a large one.
    fn stored_owners(&self, mut range: (Bound<K>, Bound<K>)) -> impl Iterator<Item = K> {
        let some = std::iter::from_fn(move || {
            let stored = self.stored(|(owner, _)| place_in(&range, &**owner), false, None);
            let mut owners =
                Vec::from_iter(self.first_few(stored, 0).0.into_iter().map(|it| K::clone(&it.0.0)));
            owners.dedup();
            range.0 = Bound::Excluded(owners.last()?.clone());
            Some(owners)
        });
        some.flatten()
    }
}

impl<K: Key, I: Key> Index<(Owner<K>, I)> for ByOwner<K, I> {
    const SPILLS: bool = true;
    /// An owner of one item has a whole node of a tree.
    const ROW_BYTES: usize = size_of::<(Owner<K>, Items<I>)>() + 6 * size_of::<(I, Slot)>();

    fn add(&mut self, (owner, item): &(Owner<K>, I), slot: Slot) {
        match self.owners.get_mut(owner) {
            Some(items) => items.slots.insert(item.clone(), slot),
            None => self.enter(owner).slots.insert(item.clone(), slot),
        };
    }

    fn add_lazily(&mut self, key @ (owner, item): &(Owner<K>, I), slot: Slot) {
        if self.is_on_disk {
            return self.add(key, slot);
        }
        self.is_lazy = true;
        let items = match self.owners.get_mut(owner) {
            Some(items) => items,
            None => self.enter(owner),
        };
        items.unsorted.push((item.clone(), slot));
        if items.unsorted.len() >= MOST_UNSORTED {
            items.sort();
        }
    }

    fn remove(&mut self, (owner, item): &(Owner<K>, I)) {
        let Some(items) = self.owners.get_mut(owner) else { return };
        items.remove(item);
        // A large one remembers where its deleted items end.
        let is_large = items.absent.as_ref().is_some_and(|absent| absent.is_large);
        if items.is_empty() && !is_large && !items.is_littered {
            self.forget(owner);
        }
    }

    fn copy_of(&self, (owner, item): &(Owner<K>, I)) -> (Owner<K>, I) {
        let owner = if let Owner::Shared(_) = owner { owner.clone() } else { self.share(owner) };
        (owner, item.clone())
    }

    fn owner_of((owner, _): &(Owner<K>, I)) -> Option<u64> {
        Some(hash_of(owner))
    }

    fn spill(&mut self) {
        self.is_on_disk = true;
    }

    fn admit(&mut self, key: &(Owner<K>, I), slot: Slot) {
        self.add(key, slot);
        if let Some(absent) = self.owners.get(&key.0).and_then(|items| items.absent.as_ref()) {
            absent.count.update(|count| count?.checked_sub(1));
        }
    }

    fn depart(&mut self, (owner, item): &(Owner<K>, I)) {
        let Some(items) = self.owners.get_mut(owner) else { return };
        items.remove(item);
        match items.is_empty() {
            true => self.forget(owner),
            false => items.widen(item).count.update(|count| Some(count? + 1)),
        }
    }

    #[inline]
    fn overwrite(&mut self, (owner, item): &(Owner<K>, I), is_held: bool) {
        if self.is_on_disk
            && let Some(items) = self.owners.get_mut(owner)
        {
            if !is_held {
                items.widen(item);
            }
            items.absent.iter().for_each(|absent| absent.count.set(None));
        }
    }

    /// A small owner leaves whole, and its first item has its mark of use. A large one keeps its ends until it is small.
    fn victims<V: Data>(table: &mut ItemTable<K, I, V>, rows: usize) -> Vec<Slot> {
        let (few, mut chosen) = (table.on_disk().map_or(0, |it| it.disk.sizes.rows), Vec::new());
        for _ in 0..2 * table.rows.len().div_ceil(rows.max(1)) {
            let unused = table.least_used(rows);
            for &slot in &unused {
                let (owner, _) = &table.rows[slot.0 as usize].key;
                table.index.sort(owner);
                let Some(Items { slots, .. }) = table.items_of(owner) else { continue };
                let is_first = slots.values().next() == Some(&slot);
                if slots.len() <= few && is_first {
                    chosen.extend(slots.values().filter(|&&slot| table.may_leave(slot)));
                } else if slots.len() > few
                    && !is_first
                    && slots.values().next_back() != Some(&slot)
                {
                    chosen.push(slot);
                }
            }
            // With fewer than it asked for, the hand has passed every row.
            if 2 * chosen.len() >= rows || unused.len() < rows {
                break;
            }
        }
        chosen
    }
}
