//! Windows of so many records of a key.

use std::collections::VecDeque;

use super::Types;
use crate::base::data::{Data, Key};
use crate::base::time::Timestamp;
use crate::dataflow::operator::{Context, Operator, Timer};

pub(crate) struct CountWindows<F, K, T, A> {
    pub(crate) size: u64,
    pub(crate) every: u64,
    pub(crate) add: F,
    pub(crate) types: Types<(K, T, A)>,
}

impl<F, K: Key, T: Data, A: Data + Default> Operator for CountWindows<F, K, T, A>
where
    F: Fn(&mut A, &T) + Send + Sync + 'static,
{
    type Key = K;
    type In = T;
    type Out = (K, A);
    /// The open windows, oldest first, each with its count.
    type State = VecDeque<(u64, A)>;

    fn process(&self, record: T, cx: &mut Context<'_, Self>) {
        let (mut open, end_of_input) = (cx.state(), Timer::event(Timestamp::MAX));
        let was_empty = open.is_empty();
        if open.back().is_none_or(|(count, _)| *count == self.every) {
            open.push_back(Default::default());
        }
        for (count, aggregate) in open.iter_mut() {
            *count += 1;
            (self.add)(aggregate, &record);
        }
        let full = open.pop_front_if(|(count, _)| *count == self.size);
        if open.is_empty() {
            open.discard();
            cx.cancel_timer(end_of_input);
        } else if was_empty {
            cx.set_timer(end_of_input);
        }
        if let Some((_, aggregate)) = full {
            cx.emit((cx.key().clone(), aggregate));
        }
    }

    /// No more records will come, so the windows are as full as they get.
    fn on_timer(&self, _: Timer, cx: &mut Context<'_, Self>) {
        let open = cx.state().discard().unwrap_or_default();
        for (_, aggregate) in open {
            cx.emit((cx.key().clone(), aggregate));
        }
    }

    fn on_expiry(&self, cx: &mut Context<'_, Self>) {
        let end_of_input = Timer::event(Timestamp::MAX);
        cx.cancel_timer(end_of_input);
        self.on_timer(end_of_input, cx);
    }
}
