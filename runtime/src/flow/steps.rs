//! The steps that hold nothing.

use std::sync::Arc;

use super::{Emit, Flow, Mark, Next, Order, Outlet};
use crate::time::Timestamp;

/// `map`, `filter` and `key_by` are all this.
pub(crate) struct FilterMap<F, U> {
    pub(crate) function: Arc<F>,
    pub(crate) next: Next<U>,
}

impl<T, U, F: Fn(T) -> Option<U> + Send + Sync> Emit<T> for FilterMap<F, U> {
    #[inline]
    fn emit(&mut self, record: T, time: Timestamp, flow: &mut Flow) {
        if let Some(output) = (self.function)(record) {
            self.next.emit(output, time, flow);
        }
    }
}

impl<U, F: Send + Sync> Outlet for FilterMap<F, U> {
    fn obey(&mut self, order: &mut Order<'_>) {
        self.next.obey(order);
    }
}

/// Gives each record to any number of consumers.
pub(crate) struct Tee<T>(pub(crate) Vec<Next<T>>);

impl<T: Clone> Emit<T> for Tee<T> {
    fn emit(&mut self, record: T, time: Timestamp, flow: &mut Flow) {
        if let Some((last, others)) = self.0.split_last_mut() {
            others.iter_mut().for_each(|next| next.emit(record.clone(), time, flow));
            last.emit(record, time, flow);
        }
    }
}

impl<T> Outlet for Tee<T> {
    fn obey(&mut self, order: &mut Order<'_>) {
        self.0.iter_mut().for_each(|next| next.obey(order));
    }
}

/// Tells its receivers once and for all not to wait for it in event time.
pub(crate) struct Timeless<T>(Next<T>);

impl<T> Timeless<T> {
    pub(crate) fn new(next: Next<T>) -> Self {
        Self(next)
    }
}

impl<T> Emit<T> for Timeless<T> {
    fn emit(&mut self, record: T, time: Timestamp, flow: &mut Flow) {
        self.0.emit(record, time, flow);
    }
}

impl<T> Outlet for Timeless<T> {
    fn obey(&mut self, order: &mut Order<'_>) {
        match order {
            Order::Begin(flow) => self.0.obey(&mut Order::Mark(Mark::Idle, flow)),
            Order::Mark(Mark::Watermark(_) | Mark::Idle | Mark::Active, _) => {}
            order => self.0.obey(order),
        }
    }
}
