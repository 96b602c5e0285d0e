//! Windows as updates: early, on time, and late.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::panes::{Results, Timing, Windowed};
use crate::base::data::{Data, Key};
use crate::base::time::{Timestamp, millis};
use crate::dataflow::operator::{Context, Operator, Timer};
use crate::dataflow::state::{Declare, MapState};
use crate::dataflow::update::Update;

/// A window's result as it stands. See [`Windows::updates`](crate::Windows::updates).
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Revision<A> {
    /// The first moment after the window. A session's moves as it grows.
    pub end: Timestamp,
    /// Whether it is early, on time or late.
    pub timing: Timing,
    /// The aggregate.
    pub value: A,
}

/// When a window is emitted before its end.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Early {
    pub(crate) every: Option<Duration>,
    pub(crate) after: Option<u64>,
}

/// What receivers have been told of an open window.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Told {
    /// How many records it has had since.
    untold: u64,
    /// The starts under which they have results for it. Sessions that merge have several.
    starts: Vec<Timestamp>,
}

/// By the window's start.
const TOLD: MapState<Timestamp, Told> = MapState::new("told");

impl<K: Key, T, A: Data> Results<K, T, A> for Early {
    type Out = Update<(K, Timestamp), Revision<A>>;

    fn declare(&self, state: &mut Declare<K>) {
        state.map(&TOLD);
    }

    fn emit<O: Operator<Key = K, Out = Self::Out>>(
        &self,
        Windowed { key, start, end, value }: Windowed<K, A>,
        timing: Timing,
        time: Timestamp,
        cx: &mut Context<'_, O>,
    ) {
        let told = cx.map(&TOLD).insert(start, Told { untold: 0, starts: vec![start] });
        for gone in told.unwrap_or_default().starts.into_iter().filter(|&it| it != start) {
            cx.emit_at(Update::delete((key.clone(), gone)), time);
        }
        cx.emit_at(Update::put((key, start), Revision { end, timing, value }), time);
    }

    fn of_late(&self, _: T) -> Option<Self::Out> {
        None
    }

    fn note_record<O: Operator<Key = K>>(
        &self,
        start: Timestamp,
        merged: &[Timestamp],
        cx: &mut Context<'_, O>,
    ) -> bool {
        let (mut all, mut told) = (cx.map(&TOLD), Told { untold: 1, starts: Vec::new() });
        for before in merged.iter().chain([&start]).filter_map(|start| all.remove(start)) {
            told.untold += before.untold;
            told.starts.extend(before.starts);
        }
        let untold = told.untold;
        all.insert(start, told);
        if let Some(every) = self.every {
            let last = cx.now().as_millis().div_euclid(millis(every)) * millis(every);
            cx.set_timer(Timer::processing(Timestamp::from_millis(last) + every));
        }
        self.after.is_some_and(|after| untold >= after)
    }

    fn early_at<O: Operator<Key = K>>(
        &self,
        timer: Timer,
        cx: &mut Context<'_, O>,
    ) -> Vec<Timestamp> {
        // Windows on the wall clock have timers of their own there.
        let is_ours =
            |every| !timer.is_event_time() && timer.time().as_millis() % millis(every) == 0;
        if !self.every.is_some_and(is_ours) {
            return Vec::new();
        }
        cx.map(&TOLD).iter().filter(|(_, told)| told.untold > 0).map(|(start, _)| *start).collect()
    }

    fn forget<O: Operator<Key = K>>(&self, start: Timestamp, cx: &mut Context<'_, O>) {
        cx.map(&TOLD).remove(&start);
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn its_names_are_pinned() {
        crate::base::codec::assert_pinned::<(super::Told, super::Revision<u8>)>("revision-1");
    }
}
