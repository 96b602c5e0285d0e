//! Windows that each have an aggregate of their own.

use super::panes::{Pane, Panes, Results, panes};
use super::spans::Window;
use crate::base::data::{Data, Key};
use crate::base::time::Timestamp;
use crate::dataflow::operator::{Context, Operator, Timer};
use crate::dataflow::state::Declare;

/// How records go into a window's aggregate.
pub(crate) trait Fold<K: Key, T, A>: Send + Sync + 'static {
    fn add(&self, aggregate: &mut A, record: &T);

    fn declare(&self, _state: &mut Declare<K>) {}

    /// Whether `record` changes the window with this end.
    fn admits<O: Operator<Key = K>>(
        &self,
        _record: &T,
        _end: Timestamp,
        _cx: &mut Context<'_, O>,
    ) -> bool {
        true
    }

    /// Drops what it keeps for the windows whose end `is_over`.
    fn forget<O: Operator<Key = K>>(
        &self,
        _is_over: impl Fn(Timestamp) -> bool,
        _cx: &mut Context<'_, O>,
    ) {
    }
}

impl<K: Key, T, A, F: Fn(&mut A, &T) + Send + Sync + 'static> Fold<K, T, A> for F {
    #[inline]
    fn add(&self, aggregate: &mut A, record: &T) {
        self(aggregate, record);
    }
}

pub(crate) struct Aggregate<F, R, K, T, A> {
    pub(crate) window: Window,
    pub(crate) fold: F,
    pub(crate) panes: Panes<R, K, T, A>,
}

impl<F, R, K: Key, T: Data, A: Data + Default> Operator for Aggregate<F, R, K, T, A>
where
    F: Fold<K, T, A>,
    R: Results<K, T, A>,
{
    type Key = K;
    type In = T;
    type Out = R::Out;
    type State = ();

    fn declare(&self, state: &mut Declare<K>) {
        self.panes.declare(state);
        self.fold.declare(state);
    }

    fn process(&self, record: T, cx: &mut Context<'_, Self>) {
        self.process_borrowed(&record, cx);
    }

    fn process_borrowed(&self, record: &T, cx: &mut Context<'_, Self>) {
        let ((time, reached), mut counted) = (self.panes.times(cx), false);
        for window in self.window.holding(time).filter(|it| it.end + self.panes.lateness > reached)
        {
            counted = true;
            if !self.fold.admits(record, window.end, cx) {
                continue;
            }
            let mut open = cx.map(&panes::<A>());
            let was_fresh = match open.get_mut(&window.end) {
                Some(pane) => {
                    self.fold.add(&mut pane.value, record);
                    std::mem::replace(&mut pane.fresh, true)
                }
                None => {
                    let mut value = A::default();
                    self.fold.add(&mut value, record);
                    open.insert(window.end, Pane { start: window.start, value, fresh: true });
                    false
                }
            };
            self.panes.changed(window, &[], was_fresh, cx);
        }
        if !counted {
            self.panes.set_aside(record.clone(), cx);
        }
    }

    fn on_timer(&self, timer: Timer, cx: &mut Context<'_, Self>) {
        if let Some(reached) = self.panes.on_timer(timer, cx) {
            self.fold.forget(|end| end + self.panes.lateness <= reached, cx);
        }
    }
}
