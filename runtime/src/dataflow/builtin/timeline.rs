//! A key's records by a time, and then by arrival.

use std::ops::RangeInclusive;

use crate::base::data::{Data, Key};
use crate::base::time::Timestamp;
use crate::dataflow::state::{MapState, MapView};

pub(super) type Place = (Timestamp, u64);

pub(super) type Timeline<T> = MapState<Place, T>;

impl<K: Key, T: Data> MapView<'_, K, Place, T> {
    /// Where the next record of this time goes.
    pub(super) fn next_place(&self, time: Timestamp) -> Place {
        let last = self.between(time..=time).next_back().map(|((_, last), _)| *last);
        (time, last.map_or(0, |last| last + 1))
    }

    pub(super) fn add_at(&mut self, time: Timestamp, record: T) -> Place {
        let place = self.next_place(time);
        self.insert(place, record);
        place
    }

    pub(super) fn between(
        &self,
        times: RangeInclusive<Timestamp>,
    ) -> impl DoubleEndedIterator<Item = (&Place, &T)> {
        self.range((*times.start(), 0)..=(*times.end(), u64::MAX))
    }
}

impl<K: Key, I: Key, T: Data> MapView<'_, K, (Timestamp, I), T> {
    /// Takes the first item out, if its time `is_over`.
    pub(super) fn pop_if(
        &mut self,
        is_over: impl Fn(Timestamp) -> bool,
    ) -> Option<((Timestamp, I), T)> {
        self.iter().next().filter(|((time, _), _)| is_over(*time))?;
        self.pop_first()
    }
}
