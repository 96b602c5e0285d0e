//! Windows that last as long as records keep coming.

use std::time::Duration;

use super::panes::{Pane, Panes, Results, panes};
use crate::base::data::{Data, Key};
use crate::dataflow::builtin::TICK;
use crate::dataflow::operator::{Context, Operator, Timer};
use crate::dataflow::state::Declare;

pub(crate) struct Sessions<F, M, R, K, T, A> {
    pub(crate) gap: Duration,
    pub(crate) add: F,
    pub(crate) merge: M,
    pub(crate) panes: Panes<R, K, T, A>,
}

impl<F, M, R, K: Key, T: Data, A: Data + Default> Operator for Sessions<F, M, R, K, T, A>
where
    F: Fn(&mut A, &T) + Send + Sync + 'static,
    M: Fn(&mut A, A) + Send + Sync + 'static,
    R: Results<K, T, A>,
{
    type Key = K;
    type In = T;
    type Out = R::Out;
    type State = ();

    fn declare(&self, state: &mut Declare<K>) {
        self.panes.declare(state);
    }

    fn process(&self, record: T, cx: &mut Context<'_, Self>) {
        self.process_borrowed(&record, cx);
    }

    fn process_borrowed(&self, record: &T, cx: &mut Context<'_, Self>) {
        let (time, reached) = self.panes.times(cx);
        // Such a record could belong to a session that is gone.
        if time + self.panes.lateness < reached {
            return self.panes.set_aside(record.clone(), cx);
        }
        let (mut end, mut open) = (time + self.gap, cx.map(&panes::<A>()));
        let touched = open.range(time + TICK..).take_while(|(_, pane)| pane.start < end);
        let (ends, starts): (Vec<_>, Vec<_>) =
            touched.map(|(end, pane)| (*end, pane.start)).unzip();
        let mut session: Option<Pane<A>> = None;
        // A fresh pane has a timer at or before its end, and that timer sets the next.
        let mut has_timer = false;
        for (its_end, pane) in ends.into_iter().filter_map(|end| Some((end, open.remove(&end)?))) {
            (end, has_timer) = (end.max(its_end), has_timer || pane.fresh);
            match &mut session {
                Some(session) => (self.merge)(&mut session.value, pane.value),
                None => session = Some(pane),
            }
        }
        let (start, mut value) =
            session.map_or((time, A::default()), |it| (it.start.min(time), it.value));
        (self.add)(&mut value, record);
        open.insert(end, Pane { start, value, fresh: true });
        self.panes.changed(start..end, &starts, has_timer, cx);
    }

    fn on_timer(&self, timer: Timer, cx: &mut Context<'_, Self>) {
        self.panes.on_timer(timer, cx);
    }
}
