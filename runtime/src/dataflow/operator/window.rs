//! Event-time windows, aggregated as records arrive.

use std::marker::PhantomData;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Context, Either, Operator, Timer};
use crate::base::data::{Data, Key};
use crate::base::error::{Result, fail};
use crate::base::time::{Timestamp, millis};
use crate::dataflow::state::{Declare, MapState};

pub(super) const TICK: Duration = Duration::from_millis(1);

/// Windows of a fixed size, counted from 1970. Each holds the times `start..end`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    size: Duration,
    slide: Duration,
}

impl Window {
    /// Windows that follow each other without overlap.
    pub fn tumbling(size: Duration) -> Self {
        Self::sliding(size, size)
    }

    /// A window of `size` that starts every `slide`. A record may be in at most 10,000.
    pub fn sliding(size: Duration, slide: Duration) -> Self {
        Self { size, slide }
    }

    pub(crate) fn check(self) -> Result<()> {
        let (size, slide) = (millis(self.size), millis(self.slide));
        if slide == 0 || slide > size || size / slide > 10_000 {
            fail!(
                Graph,
                "a window's slide must be at least 1 ms, and from 1/10,000 of its size to all of it"
            );
        }
        Ok(())
    }

    /// This text is stored, in signatures.
    pub(crate) fn describe(self) -> String {
        format!("windows of {} ms that start every {} ms", millis(self.size), millis(self.slide))
    }

    /// The ends of the windows that hold `time`, earliest first.
    pub(super) fn ends(self, time: Timestamp) -> impl Iterator<Item = Timestamp> {
        let [size, slide] = [self.size, self.slide].map(|span| i128::from(millis(span)));
        let time = i128::from(time.as_millis());
        let first = (time - size).div_euclid(slide) + 1..=time.div_euclid(slide);
        let end = move |n: i128| i64::try_from(n * slide + size).unwrap_or(i64::MAX);
        first.map(move |n| Timestamp::from_millis(end(n)))
    }
}

/// The result of one window of one key. Its event time is the window's last millisecond.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Windowed<K, A> {
    /// The key.
    pub key: K,
    /// The window's first moment.
    pub start: Timestamp,
    /// The first moment after it.
    pub end: Timestamp,
    /// The aggregate.
    pub value: A,
}

/// An open window. It is emitted at its end, and dropped once late records are no longer allowed.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Pane<A> {
    start: Timestamp,
    value: A,
    /// Whether it has changed since it was last emitted.
    fresh: bool,
}

impl<A> Pane<A> {
    pub(crate) fn into_window<K>(self, key: K, end: Timestamp) -> Windowed<K, A> {
        Windowed { key, start: self.start, end, value: self.value }
    }
}

/// Panes by their end.
pub(crate) const fn panes<A>() -> MapState<Timestamp, Pane<A>> {
    MapState::new("panes")
}

/// Emits the panes that have ended by `time`, drops those past their lateness, and sets the timer
/// for what comes next.
fn close<K: Key, T, A: Data, O: Operator<Key = K, Out = Either<Windowed<K, A>, T>>>(
    time: Timestamp,
    lateness: Duration,
    cx: &mut Context<'_, O>,
) {
    let ended: Vec<_> = cx.map(&panes::<A>()).range(..=time).map(|(end, _)| *end).collect();
    for end in ended {
        let mut open = cx.map(&panes::<A>());
        let pane = if end + lateness <= time {
            open.remove(&end)
        } else if open.get(&end).is_some_and(|pane| pane.fresh) {
            let pane = open.get_mut(&end);
            pane.map(|pane| Pane { fresh: std::mem::take(&mut pane.fresh), ..pane.clone() })
        } else {
            None
        };
        if let Some(pane) = pane.filter(|pane| pane.fresh) {
            let windowed = pane.into_window(cx.key().clone(), end);
            cx.emit_at(Either::Left(windowed), end - TICK);
        }
    }
    let open = cx.map(&panes::<A>());
    let purge = open.range(..=time).next().map(|(end, _)| *end + lateness);
    let emit = open.range(time..).map(|(end, _)| *end).find(|end| *end > time);
    purge.into_iter().chain(emit).for_each(|next| cx.set_timer(Timer::event(next)));
}

/// A pane that ends at `end` has changed, and had no timer.
fn schedule<K: Key, T, A: Data, O: Operator<Key = K, Out = Either<Windowed<K, A>, T>>>(
    end: Timestamp,
    lateness: Duration,
    cx: &mut Context<'_, O>,
) {
    let watermark = cx.watermark();
    if end <= watermark { close(watermark, lateness, cx) } else { cx.set_timer(Timer::event(end)) }
}

fn set_aside<W, T, O: Operator<Out = Either<W, T>>>(record: T, cx: &mut Context<'_, O>) {
    cx.count_late();
    cx.emit(Either::Right(record));
}

/// Tumbling and sliding windows.
pub(crate) struct Aggregate<F, K, T, A> {
    pub(crate) window: Window,
    pub(crate) lateness: Duration,
    pub(crate) add: F,
    pub(crate) types: PhantomData<fn(K, T) -> A>,
}

impl<F, K: Key, T: Data, A: Data + Default> Operator for Aggregate<F, K, T, A>
where
    F: Fn(&mut A, &T) + Send + Sync + 'static,
{
    type Key = K;
    type In = T;
    type Out = Either<Windowed<K, A>, T>;
    type State = ();

    fn declare(&self, state: &mut Declare<K>) {
        state.map(&panes::<A>());
    }

    fn process(&self, record: T, cx: &mut Context<'_, Self>) {
        let (watermark, mut counted) = (cx.watermark(), false);
        for end in self.window.ends(cx.time()).filter(|&end| end + self.lateness > watermark) {
            counted = true;
            let mut open = cx.map(&panes::<A>());
            let was_fresh = match open.get_mut(&end) {
                Some(pane) => {
                    (self.add)(&mut pane.value, &record);
                    std::mem::replace(&mut pane.fresh, true)
                }
                None => {
                    let mut value = A::default();
                    (self.add)(&mut value, &record);
                    open.insert(end, Pane { start: end - self.window.size, value, fresh: true });
                    false
                }
            };
            if !was_fresh {
                schedule(end, self.lateness, cx);
            }
        }
        if !counted {
            set_aside(record, cx);
        }
    }

    fn on_timer(&self, timer: Timer, cx: &mut Context<'_, Self>) {
        close(timer.time(), self.lateness, cx);
    }
}

/// Windows that last as long as records keep coming.
pub(crate) struct Sessions<F, M, K, T, A> {
    pub(crate) gap: Duration,
    pub(crate) lateness: Duration,
    pub(crate) add: F,
    pub(crate) merge: M,
    pub(crate) types: PhantomData<fn(K, T) -> A>,
}

impl<F, M, K: Key, T: Data, A: Data + Default> Operator for Sessions<F, M, K, T, A>
where
    F: Fn(&mut A, &T) + Send + Sync + 'static,
    M: Fn(&mut A, A) + Send + Sync + 'static,
{
    type Key = K;
    type In = T;
    type Out = Either<Windowed<K, A>, T>;
    type State = ();

    fn declare(&self, state: &mut Declare<K>) {
        state.map(&panes::<A>());
    }

    fn process(&self, record: T, cx: &mut Context<'_, Self>) {
        let time = cx.time();
        // Such a record could belong to a session that is gone.
        if time + self.lateness < cx.watermark() {
            return set_aside(record, cx);
        }
        let (mut end, mut open) = (time + self.gap, cx.map(&panes::<A>()));
        let touched = open.range(time + TICK..).take_while(|(_, pane)| pane.start < end);
        let touched: Vec<_> = touched.map(|(end, _)| *end).collect();
        let mut session: Option<Pane<A>> = None;
        // A fresh pane has a timer at or before its end, and that timer sets the next.
        let mut has_timer = false;
        for (its_end, pane) in touched.into_iter().filter_map(|end| Some((end, open.remove(&end)?)))
        {
            (end, has_timer) = (end.max(its_end), has_timer || pane.fresh);
            match &mut session {
                Some(session) => (self.merge)(&mut session.value, pane.value),
                None => session = Some(pane),
            }
        }
        let (start, mut value) =
            session.map_or((time, A::default()), |it| (it.start.min(time), it.value));
        (self.add)(&mut value, &record);
        open.insert(end, Pane { start, value, fresh: true });
        if !has_timer {
            schedule(end, self.lateness, cx);
        }
    }

    fn on_timer(&self, timer: Timer, cx: &mut Context<'_, Self>) {
        close(timer.time(), self.lateness, cx);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn its_names_are_pinned() {
        crate::base::codec::assert_pinned::<Pane<u8>>("pane-1");
        crate::base::codec::assert_pinned::<Either<Windowed<u8, bool>, u8>>("windowed-1");
    }
}
