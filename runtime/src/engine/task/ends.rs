//! A task's inboxes, or its outboxes, and which of them are in use.
//!
//! In a wide job most channels are at rest most of the time. A turn of work passes those over.

use std::ops::Deref;

use fixedbitset::FixedBitSet;

/// An end is *active* from when it is lent to be changed, until it is seen to be at rest.
pub(crate) struct Ends<E> {
    all: Vec<E>,
    active: FixedBitSet,
}

impl<E> Ends<E> {
    pub(crate) fn get_mut(&mut self, channel: usize) -> &mut E {
        self.active.insert(channel);
        &mut self.all[channel]
    }

    pub(crate) fn all_mut(&mut self) -> &mut [E] {
        self.active.insert_range(..);
        &mut self.all
    }

    /// Those that may not be at rest, in order, each with its number.
    pub(crate) fn active(&self) -> impl Iterator<Item = (usize, &E)> {
        self.active.ones().map(|channel| (channel, &self.all[channel]))
    }

    /// Hands `visit` the active ones among the first `count`. It returns whether that one is now at rest.
    pub(crate) fn tend(&mut self, count: usize, mut visit: impl FnMut(usize, &mut E) -> bool) {
        for channel in 0..count {
            if self.active.contains(channel) && visit(channel, &mut self.all[channel]) {
                self.active.remove(channel);
            }
        }
    }

    pub(crate) fn each_active(&mut self, mut visit: impl FnMut(usize, &mut E)) {
        for channel in self.active.ones() {
            visit(channel, &mut self.all[channel]);
        }
    }
}

impl<E> FromIterator<E> for Ends<E> {
    fn from_iter<I: IntoIterator<Item = E>>(ends: I) -> Self {
        let all = Vec::from_iter(ends);
        let mut active = FixedBitSet::with_capacity(all.len());
        active.insert_range(..);
        Self { all, active }
    }
}

impl<E> Deref for Ends<E> {
    type Target = [E];

    fn deref(&self) -> &[E] {
        &self.all
    }
}
