//! Reading the items of one owner, some of which may be on disk.

use std::borrow::Cow;
use std::ops::Bound::{self, Excluded};
use std::ops::RangeBounds;

use super::fetching::{interleave, place_in};
use super::order::within;
use super::owners::{Absent, ItemTable, Items};
use crate::base::data::{Data, Key};

/// It is borrowed if it is in memory.
pub(super) type Item<'a, I, V> = (Cow<'a, I>, Cow<'a, V>);
type Walk<'a, I, V> = Box<dyn Iterator<Item = Item<'a, I, V>> + 'a>;

type InPart<'a, K, I, V> = Option<Box<Between<'a, K, I, V>>>;

/// The items within a range, from either end.
pub(super) struct Between<'a, K, I: Clone, V: Clone> {
    table: &'a ItemTable<K, I, V>,
    owner: &'a K,
    items: (&'a Items<I>, &'a Absent<I>),
    left: (Bound<I>, Bound<I>),
    walks: [Option<Walk<'a, I, V>>; 2],
}

impl<'a, K: Key, I: Key, V: Data> Between<'a, K, I, V> {
    /// It goes to the disk only once it has passed the items that come before all there.
    fn walk(&self, is_backward: bool) -> Walk<'a, I, V> {
        let Self { table, owner, items: (items, absent), .. } = *self;
        let held = |range: (Bound<I>, Bound<I>)| {
            let mut slots = within(&items.slots, range);
            std::iter::from_fn(move || if is_backward { slots.next_back() } else { slots.next() })
                .filter_map(|(item, &slot)| {
                    Some((Cow::Borrowed(item), Cow::Borrowed(table.at(slot)?)))
                })
        };
        let is_near = move |(item, _): &Item<'a, I, V>| absent.follows(item, is_backward);
        let (range, rest) = (self.left.clone(), held(self.left.clone()).skip_while(is_near));
        let far = std::iter::once_with(move || {
            let place = move |item: &I| place_in(&range, item).then(place_in(&absent.range, item));
            let stored = table.stored_items(owner, place, is_backward).map(|((_, item), value)| {
                absent.read.update(|read| read + 1);
                (Cow::Owned(item), Cow::Owned(value))
            });
            interleave(rest, stored, move |a, b| (a.0 < b.0) != is_backward)
        });
        Box::new(held(self.left.clone()).take_while(is_near).chain(far.flatten()))
    }

    fn step(&mut self, is_backward: bool) -> Option<Item<'a, I, V>> {
        let end = usize::from(is_backward);
        let mut walk = self.walks[end].take().unwrap_or_else(|| self.walk(is_backward));
        let next = walk.next().filter(|(item, _)| self.left.contains(&**item));
        self.walks[end] = Some(walk);
        let passed = Excluded(I::clone(&next.as_ref()?.0));
        *if is_backward { &mut self.left.1 } else { &mut self.left.0 } = passed;
        next
    }
}

impl<'a, K: Key, I: Key, V: Data> Iterator for Between<'a, K, I, V> {
    type Item = Item<'a, I, V>;

    fn next(&mut self) -> Option<Self::Item> {
        self.step(false)
    }
}

impl<K: Key, I: Key, V: Data> DoubleEndedIterator for Between<'_, K, I, V> {
    fn next_back(&mut self) -> Option<Self::Item> {
        self.step(true)
    }
}

impl<K: Key, I: Key, V: Data> ItemTable<K, I, V> {
    /// The items within `range` of an owner that is whole in memory, or else a walk over those of any other.
    #[inline]
    pub(super) fn between<'a, R: RangeBounds<I>>(
        &'a self,
        owner: &'a K,
        range: R,
    ) -> (impl DoubleEndedIterator<Item = (&'a I, &'a V)> + use<'a, K, I, V, R>, InPart<'a, K, I, V>)
    {
        let (mut slots, mut walk) = Default::default();
        match self.items_of(owner) {
            Some(items @ Items { absent: Some(absent), .. }) => {
                let left = (range.start_bound().cloned(), range.end_bound().cloned());
                let (items, walks) = ((items, &**absent), [None, None]);
                walk = Some(Box::new(Between { table: self, owner, items, left, walks }));
            }
            Some(items) => slots = within(&items.slots, range),
            None => {}
        }
        (slots.filter_map(|(item, &slot)| Some((item, self.at(slot)?))), walk)
    }

    /// Keeps an item that was read from the disk until its owner is next loaded, so that it can be lent.
    pub(super) fn lend_item<'a>(&'a self, owner: &K, item: Item<'a, I, V>) -> (&'a I, &'a V) {
        if let (Cow::Borrowed(item), Cow::Borrowed(value)) = item {
            return (item, value);
        }
        let row = ((self.index.share(owner), item.0.into_owned()), item.1.into_owned());
        let ((_, item), value) = self.lent.get_or_init(Default::default).alloc(row);
        (item, value)
    }

    #[inline]
    pub(super) fn item(&self, owner: &K, item: &I) -> Option<&V> {
        let items = self.items_of(owner)?;
        match items.slots.get(item) {
            Some(&slot) => self.at(slot),
            None => {
                items.absent.as_ref().filter(|absent| absent.range.contains(item))?;
                let key = (self.index.share(owner), item.clone());
                let value = self.peek(&key)?;
                Some(self.lend_item(owner, (Cow::Owned(key.1), Cow::Owned(value))).1)
            }
        }
    }

    /// It counts those on the disk once, and then keeps track for as long as any item is in memory.
    pub(super) fn count_items(&self, owner: &K) -> usize {
        let Some(items) = self.items_of(owner) else { return 0 };
        let stored = items.absent.as_ref().map_or(0, |absent| {
            let count =
                || self.stored_items(owner, |it| place_in(&absent.range, it), false).count();
            let count = absent.count.get().unwrap_or_else(count);
            absent.count.set(Some(count));
            count
        });
        items.slots.len() + stored
    }
}
