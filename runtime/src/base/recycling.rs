//! Records go back to the task that made them, which frees one for each that it makes.
//!
//! A batch is let go last on any thread. To free its strings there, thousands at a time, is an
//! allocator's worst case. To free one, and ask for one like it on the same thread, is its best.

use std::cell::OnceCell;
use std::mem::{needs_drop, take};
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use prefetch_index::prefetch_index;
use serde::{Deserialize, Serialize};

use super::allowance::{Allowance, Taken};
use super::codec;

/// What would go past this is freed where it is let go. It has room for a sink's batch, which is let
/// go all at once. A maker may hold as much again.
const MOST_BYTES: usize = 20 << 20;
/// So is a shorter list than this. A task that has little to do then holds nothing.
const FEWEST_ITEMS: usize = 32;
/// One list in so many is freed whole. Otherwise as many items as a burst once left would stay for ever.
const SHED_EVERY: usize = 256;

thread_local!(static ALLOWANCE: OnceCell<Arc<Allowance>> = const { OnceCell::new() });

/// From now on, what comes back to the makers on this thread must fit in `allowance` too.
pub(crate) fn limit_to(allowance: Arc<Allowance>) {
    ALLOWANCE.with(|own| _ = own.set(allowance));
}

type Spent<T> = (Vec<T>, Option<Taken>);

/// Lists that have come back, and their weight.
struct Bin<T>(Mutex<(Vec<Spent<T>>, usize)>);

struct Home<T> {
    bin: Weak<Bin<T>>,
    bytes: usize,
    allowance: Option<Arc<Allowance>>,
}

/// The maker's end. It does nothing for a type that owns no memory.
pub(crate) struct Recycler<T> {
    bin: Arc<Bin<T>>,
    spent: Vec<Spent<T>>,
    lists: usize,
}

impl<T> Default for Recycler<T> {
    fn default() -> Self {
        Self { bin: Arc::new(Bin(Mutex::default())), spent: Vec::new(), lists: 0 }
    }
}

impl<T> Recycler<T> {
    /// Call it for each item that is made.
    #[inline]
    pub(crate) fn free_one(&mut self)
    where
        T: Serialize,
    {
        if !needs_drop::<T>() {
            return;
        }
        match self.spent.last_mut().filter(|(list, _)| !list.is_empty()) {
            Some((list, _)) => {
                prefetch_index(&list[..], list.len().wrapping_sub(2 * codec::AHEAD));
                codec::prefetch(list.get(list.len().wrapping_sub(codec::AHEAD)));
                list.truncate(list.len() - 1);
            }
            None => self.next_list(),
        }
    }

    #[cold]
    fn next_list(&mut self) {
        self.lists += usize::from(self.spent.pop().is_some());
        if self.spent.is_empty() {
            self.spent = take(&mut *self.bin.0.lock()).0;
        }
        if self.lists >= SHED_EVERY && self.spent.len() > 1 {
            self.lists = 0;
            self.spent.pop();
        }
        self.spent.last_mut().and_then(|(list, _)| list.pop());
    }

    /// Has `items`, which weigh `bytes`, come back here.
    pub(crate) fn claim(&self, items: &mut Returnable<T>, bytes: usize) {
        if needs_drop::<T>() && items.len() >= FEWEST_ITEMS {
            let allowance = ALLOWANCE.try_with(|own| own.get().cloned()).ok().flatten();
            items.home = Some(Home { bin: Arc::downgrade(&self.bin), bytes, allowance });
        }
    }
}

/// A list whose items may go back to a [`Recycler`].
#[derive(Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct Returnable<T> {
    items: Vec<T>,
    #[serde(skip, default = "Option::default")]
    home: Option<Home<T>>,
}

impl<T> From<Vec<T>> for Returnable<T> {
    fn from(items: Vec<T>) -> Self {
        Self { items, home: None }
    }
}

impl<T> Deref for Returnable<T> {
    type Target = Vec<T>;

    #[inline]
    fn deref(&self) -> &Vec<T> {
        &self.items
    }
}

impl<T> DerefMut for Returnable<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Vec<T> {
        &mut self.items
    }
}

impl<T> IntoIterator for Returnable<T> {
    type Item = T;
    type IntoIter = std::vec::IntoIter<T>;

    fn into_iter(mut self) -> Self::IntoIter {
        self.home = None;
        take(&mut self.items).into_iter()
    }
}

impl<T> Drop for Returnable<T> {
    fn drop(&mut self) {
        let Some(Home { bin, bytes, allowance }) = self.home.take() else { return };
        let Some(bin) = bin.upgrade() else { return };
        let Ok(taken) = allowance.map(|it| it.take(bytes, 0).ok_or(())).transpose() else { return };
        let (lists, held) = &mut *bin.0.lock();
        if *held + bytes <= MOST_BYTES {
            lists.push((take(&mut self.items), taken));
            *held += bytes;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_comes_back_is_bounded_and_is_freed_by_use_or_with_its_maker() {
        let (item, mut recycler) = (Arc::new(()), Recycler::default());
        let alive = || Arc::strong_count(&item) - 1;
        let make = |recycler: &Recycler<_>| {
            let mut items = Returnable::from(vec![item.clone(); 100]);
            recycler.claim(&mut items, MOST_BYTES / 2);
            items
        };
        drop([(); 5].map(|()| make(&recycler)));
        assert_eq!(alive(), 200);
        for _ in 0..150 {
            recycler.free_one();
        }
        assert_eq!(alive(), 50);
        let late = make(&recycler);
        drop(recycler);
        assert_eq!(alive(), 100);
        drop(late);
        assert_eq!(alive(), 0);
    }

    #[test]
    fn the_makers_of_a_job_share_its_allowance() {
        let (item, allowance) = (Arc::new(()), Arc::<Allowance>::default());
        allowance.set_limit(250);
        let items = item.clone();
        let make_and_drop = move || {
            limit_to(allowance);
            [(); 5].map(|()| {
                let (recycler, mut list) = (Recycler::default(), vec![items.clone(); 100].into());
                recycler.claim(&mut list, 100);
                recycler
            })
        };
        let _recyclers = std::thread::spawn(make_and_drop).join().unwrap();
        assert_eq!(Arc::strong_count(&item) - 1, 200);
    }

    #[test]
    fn what_a_burst_has_left_goes_under_a_steady_flow() {
        let (item, mut recycler) = (Arc::new(()), Recycler::default());
        let mut make = |count| {
            for _ in 0..count {
                recycler.free_one();
            }
            let mut items = Returnable::from(vec![item.clone(); count]);
            recycler.claim(&mut items, count);
            items
        };
        drop([100; 50].map(&mut make));
        for _ in 0..60 * SHED_EVERY {
            make(100);
        }
        assert!(Arc::strong_count(&item) <= 201);
    }
}
