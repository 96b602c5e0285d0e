//! Maps and lists under a key. Each item is a row of its own, so a delta holds only what changed.

use std::any::Any;

use std::fmt;
use std::marker::PhantomData;
use std::ops::RangeBounds;

use super::AnyTable;
use super::directory::Slot;
use super::index::Sorted;
use super::owner::Owner;
use super::owners::ItemTable;
use super::paging::Wanted;
use super::table::Table;
use crate::base::codec::Packet;
use crate::base::data::{Data, Key, Part, key_group};
use crate::base::error::Result;
use crate::dataflow::request::{Bounds, page};

macro_rules! handles {
    ($($(#[$doc:meta])* $name:ident<$($param:ident),*>;)*) => {$(
        $(#[$doc])*
        pub struct $name<$($param),*> {
            pub(crate) name: &'static str,
            types: PhantomData<fn() -> ($($param,)*)>,
        }

        impl<$($param),*> $name<$($param),*> {
            /// A handle for the state of this name. The name identifies it across restarts.
            pub const fn new(name: &'static str) -> Self {
                Self { name, types: PhantomData }
            }
        }

        impl<$($param),*> fmt::Debug for $name<$($param),*> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_tuple(stringify!($name)).field(&self.name).finish()
            }
        }
    )*};
}

handles! {
    /// Names a sorted map that each key has. See [`Context::map`](crate::Context::map).
    MapState<I, V>;
    /// Names a list that each key has. See [`Context::list`](crate::Context::list).
    ListState<V>;
    /// Names a map that every task holds whole. See
    /// [`Keyed::process_with`](crate::Keyed::process_with).
    BroadcastState<I, V>;
}

pub(crate) type SharedTable<I, V> = Table<I, V, Sorted<I>>;

/// What an operator does with any of its collections.
pub(crate) trait Collection<K>: AnyTable {
    /// Deletes all that `owner` has.
    fn clear(&mut self, owner: &K);
    fn has(&mut self, owner: &K) -> bool;

    /// Shows the key of each item, in no meaningful order.
    fn each_owner(&self, visit: &mut dyn FnMut(&K));

    /// The first `limit` keys that are wanted and have items.
    fn owners(&mut self, wanted: &Wanted<K>, limit: usize) -> Vec<K>;

    /// The items of `owner` within `range`, less the first `skip`, up to `limit`.
    fn page(&mut self, owner: &K, range: &Packet, skip: usize, limit: usize) -> Result<Packet>;

    /// Takes over what `part` owns of the same collection of an old task.
    fn adopt(&mut self, old: Box<dyn Collection<K>>, part: Part);
}

impl<K: Key, I: Key, V: Data> Collection<K> for ItemTable<K, I, V> {
    fn clear(&mut self, owner: &K) {
        MapView::of(self, owner).clear();
    }

    fn has(&mut self, owner: &K) -> bool {
        !MapView::of(self, owner).is_empty()
    }

    fn each_owner(&self, visit: &mut dyn FnMut(&K)) {
        self.each_row(|(owner, _), _| visit(owner));
    }

    fn owners(&mut self, wanted: &Wanted<K>, limit: usize) -> Vec<K> {
        self.first_owners(wanted, limit)
    }

    fn page(&mut self, owner: &K, range: &Packet, skip: usize, limit: usize) -> Result<Packet> {
        let range = range.get::<Bounds<I>>().map_err(|error| error.within("wrong type of item"))?;
        let view = MapView::of(self, owner);
        page::<I, V>(view.range_cloned(range.clone()).skip(skip).take(limit)).map(Packet::new)
    }

    fn adopt(&mut self, old: Box<dyn Collection<K>>, part: Part) {
        let rows =
            (old as Box<dyn Any>).downcast::<Self>().into_iter().flat_map(|old| old.into_rows());
        for (key, value) in rows.filter(|((owner, _), _)| part.owns_key(&**owner)) {
            self.put(&key, value);
        }
    }
}

/// The table of this name and type among `tables`.
pub(crate) fn find<'a, T: AnyTable>(
    mut tables: impl Iterator<Item = &'a mut dyn AnyTable>,
    name: &str,
) -> &'a mut T {
    let table = tables.find(|table| table.name() == name);
    match table.and_then(|table| (table as &mut dyn Any).downcast_mut()) {
        Some(table) => table,
        None => panic!("the state `{name}` is used, but was not declared with these types"),
    }
}

/// What `owner` has in `table`, if that is a map of these types.
pub(crate) fn items_of<K: Key, I: Key, V: Data>(
    table: &mut dyn AnyTable,
    owner: &K,
) -> Option<Vec<(I, V)>> {
    let view = MapView::of((table as &mut dyn Any).downcast_mut::<ItemTable<K, I, V>>()?, owner);
    Some(view.range_cloned(..).collect())
}

/// Where an operator lists its maps and lists. See [`Operator::declare`](crate::Operator::declare).
pub struct Declare<K> {
    pub(crate) collections: Vec<Box<dyn Collection<K>>>,
}

impl<K: Key> Declare<K> {
    /// Gives each key this map.
    pub fn map<I: Key, V: Data>(&mut self, state: &MapState<I, V>) -> &mut Self {
        self.collections.push(Box::new(ItemTable::<K, I, V>::by_key(state.name, |(owner, _)| {
            key_group(owner)
        })));
        self
    }

    /// Gives each key this list.
    pub fn list<V: Data>(&mut self, state: &ListState<V>) -> &mut Self {
        self.map(&MapState::<u64, V>::new(state.name))
    }
}

impl<K: Key> fmt::Debug for Declare<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.collections.iter().map(|table| table.name())).finish()
    }
}

/// The current key's map, sorted by item.
///
/// It may be larger than memory. But what one call of the operator changes or borrows is in memory until that returns.
pub struct MapView<'a, K, I, V> {
    items: &'a mut ItemTable<K, I, V>,
    owner: &'a K,
}

impl<'a, K: Key, I: Key, V: Data> MapView<'a, K, I, V> {
    pub(crate) fn new(all: &'a mut [Box<dyn Collection<K>>], name: &str, owner: &'a K) -> Self {
        let tables = all.iter_mut().map(|table| &mut **table as &mut dyn AnyTable);
        Self::of(find(tables, name), owner)
    }

    pub(super) fn of(items: &'a mut ItemTable<K, I, V>, owner: &'a K) -> Self {
        items.load_owner(owner);
        Self { items, owner }
    }

    fn slot(&mut self, item: &I) -> Option<Slot> {
        self.items.load_item(self.owner, item);
        self.items.items_of(self.owner)?.slots.get(item).copied()
    }

    /// Starts to load what an insertion of `item` will read.
    pub(crate) fn prefetch(&self, item: I) {
        self.items.prefetch_cell(&(self.items.index.share(self.owner), item));
    }

    /// The value of `item`.
    pub fn get(&self, item: &I) -> Option<&V> {
        self.items.item(self.owner, item)
    }

    /// The value of `item`, which counts as written.
    pub fn get_mut(&mut self, item: &I) -> Option<&mut V> {
        let slot = self.slot(item)?;
        self.items.modify(slot)
    }

    /// Sets the value of `item`, and returns the old one.
    pub fn insert(&mut self, item: I, value: V) -> Option<V> {
        self.items.load_item(self.owner, &item);
        self.items.insert_owned((self.items.index.share(self.owner), item), value)
    }

    /// Deletes `item`, and returns its value.
    pub fn remove(&mut self, item: &I) -> Option<V> {
        let slot = self.slot(item)?;
        let old = self.items.replace(slot, None);
        self.items.load_owner(self.owner);
        old
    }

    /// The items within `range`, in order. A range that ends before it starts has none.
    pub fn range(&self, range: impl RangeBounds<I>) -> impl DoubleEndedIterator<Item = (&I, &V)> {
        let (whole, walk) = self.items.between(self.owner, range);
        whole.chain(walk.into_iter().flatten().map(|item| self.items.lend_item(self.owner, item)))
    }

    /// Copies of the items within `range`. Those from the disk do not stay in memory, so this can pass over any number.
    pub fn range_cloned(
        &self,
        range: impl RangeBounds<I>,
    ) -> impl DoubleEndedIterator<Item = (I, V)> {
        let (whole, walk) = self.items.between(self.owner, range);
        let walk = walk.into_iter().flatten();
        let whole = whole.map(|(item, value)| (item.clone(), value.clone()));
        whole.chain(walk.map(|(item, value)| (item.into_owned(), value.into_owned())))
    }

    /// All items, in order.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (&I, &V)> {
        self.range(..)
    }

    /// Deletes the first item, and returns it.
    pub fn pop_first(&mut self) -> Option<(I, V)> {
        let item = self.iter().next()?.0.clone();
        self.remove(&item).map(|value| (item, value))
    }

    /// How many items there are.
    pub fn len(&self) -> usize {
        self.items.count_items(self.owner)
    }

    /// Whether there is no item.
    pub fn is_empty(&self) -> bool {
        self.items.items_of(self.owner).is_none_or(|items| items.slots.is_empty())
    }

    /// Deletes every item.
    pub fn clear(&mut self) {
        while self.pop_first().is_some() {}
    }
}

/// A key's map of nothing, to add to. That needs no order, so its items are not sorted for it.
pub(crate) struct SetView<'a, K, I> {
    items: &'a mut ItemTable<K, I, ()>,
    owner: Owner<K>,
}

impl<'a, K: Key, I: Key> SetView<'a, K, I> {
    pub(crate) fn new(all: &'a mut [Box<dyn Collection<K>>], name: &str, owner: &K) -> Self {
        let tables = all.iter_mut().map(|table| &mut **table as &mut dyn AnyTable);
        Self::of(find(tables, name), owner)
    }

    pub(super) fn of(items: &'a mut ItemTable<K, I, ()>, owner: &K) -> Self {
        if items.is_on_disk {
            items.load_owner(owner);
        }
        Self { owner: items.index.share(owner), items }
    }

    /// Adds `item`, and returns whether it is new. If not, nothing is written.
    pub(crate) fn add(&mut self, item: I) -> bool {
        self.items.load_item(&self.owner, &item);
        self.items.insert_new((self.owner.clone(), item), ())
    }
}

impl<K: Key, I: Key + fmt::Debug, V: Data + fmt::Debug> fmt::Debug for MapView<'_, K, I, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter()).finish()
    }
}

/// The current key's list.
pub struct ListView<'a, K, V>(pub(crate) MapView<'a, K, u64, V>);

impl<K: Key, V: Data> ListView<'_, K, V> {
    /// Adds a value at the end.
    pub fn push(&mut self, value: V) {
        self.0.items.load_end(self.0.owner, true);
        let next = self.0.iter().next_back().map_or(0, |(last, _)| last + 1);
        self.0.insert(next, value);
    }

    /// Deletes the oldest value, and returns it.
    pub fn pop_front(&mut self) -> Option<V> {
        self.0.pop_first().map(|(_, value)| value)
    }

    /// The values, oldest first.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = &V> {
        self.0.iter().map(|(_, value)| value)
    }

    /// Copies of the values, as from [`MapView::range_cloned`].
    pub fn iter_cloned(&self) -> impl DoubleEndedIterator<Item = V> {
        self.0.range_cloned(..).map(|(_, value)| value)
    }

    /// How many values there are.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether there is no value.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Deletes every value.
    pub fn clear(&mut self) {
        self.0.clear();
    }
}

impl<K: Key, V: Data + fmt::Debug> fmt::Debug for ListView<'_, K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.iter()).finish()
    }
}
