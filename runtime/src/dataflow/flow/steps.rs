//! The steps that hold nothing.

use std::marker::PhantomData;
use std::sync::Arc;

use super::{Emit, Flow, Mark, Next, Outlet, StepCommand};
use crate::base::time::Timestamp;

/// `map`, `filter_map` and `key_by` are all this.
pub(crate) struct FilterMap<F, N: ?Sized, U> {
    function: Arc<F>,
    next: Box<N>,
    output: PhantomData<fn(U)>,
}

impl<F, N: ?Sized, U> FilterMap<F, N, U> {
    pub(crate) fn new(function: &Arc<F>, next: Box<N>) -> Self {
        Self { function: function.clone(), next, output: PhantomData }
    }
}

impl<T, U, F: Fn(T) -> Option<U> + Send + Sync, N: Emit<U> + ?Sized> Emit<T>
    for FilterMap<F, N, U>
{
    #[inline]
    fn emit(&mut self, record: T, time: Timestamp, flow: &mut Flow) {
        if let Some(output) = (self.function)(record) {
            self.next.emit(output, time, flow);
        }
    }
}

impl<U, F: Send + Sync, N: Outlet + ?Sized> Outlet for FilterMap<F, N, U> {
    fn apply(&mut self, command: &mut StepCommand<'_>) {
        self.next.apply(command);
    }
}

/// The same with a function that only reads its record.
pub(crate) struct Pick<F, U>(pub(crate) Arc<F>, pub(crate) Next<U>);

impl<T: Clone, U, F: Fn(&T) -> Option<U> + Send + Sync> Emit<T> for Pick<F, U> {
    fn emit(&mut self, record: T, time: Timestamp, flow: &mut Flow) {
        self.emit_borrowed(&record, time, flow);
    }

    #[inline]
    fn emit_borrowed(&mut self, record: &T, time: Timestamp, flow: &mut Flow) {
        if let Some(output) = (self.0)(record) {
            self.1.emit(output, time, flow);
        }
    }
}

impl<F: Send + Sync, U> Outlet for Pick<F, U> {
    fn apply(&mut self, command: &mut StepCommand<'_>) {
        self.1.apply(command);
    }
}

/// Passes on the records that a function keeps.
pub(crate) struct Filter<F, T>(pub(crate) Arc<F>, pub(crate) Next<T>);

impl<T: Clone, F: Fn(&T) -> bool + Send + Sync> Emit<T> for Filter<F, T> {
    fn emit(&mut self, record: T, time: Timestamp, flow: &mut Flow) {
        if (self.0)(&record) {
            self.1.emit(record, time, flow);
        }
    }

    fn emit_borrowed(&mut self, record: &T, time: Timestamp, flow: &mut Flow) {
        if (self.0)(record) {
            self.1.emit_borrowed(record, time, flow);
        }
    }
}

impl<F: Send + Sync, T> Outlet for Filter<F, T> {
    fn apply(&mut self, command: &mut StepCommand<'_>) {
        self.1.apply(command);
    }
}

/// Moves each record's time on to what a function says, if that is later.
pub(crate) struct Postpone<F, T>(pub(crate) Arc<F>, pub(crate) Next<T>);

impl<T, F: Fn(&T) -> Timestamp + Send + Sync> Emit<T> for Postpone<F, T> {
    fn emit(&mut self, record: T, time: Timestamp, flow: &mut Flow) {
        let time = time.max((self.0)(&record));
        self.1.emit(record, time, flow);
    }
}

impl<F: Send + Sync, T> Outlet for Postpone<F, T> {
    fn apply(&mut self, command: &mut StepCommand<'_>) {
        self.1.apply(command);
    }
}

/// Gives each record to any number of consumers.
pub(crate) struct Tee<T>(pub(crate) Vec<Next<T>>);

impl<T: Clone> Emit<T> for Tee<T> {
    fn emit(&mut self, record: T, time: Timestamp, flow: &mut Flow) {
        if let Some((last, others)) = self.0.split_last_mut() {
            for next in others.iter_mut() {
                next.emit_borrowed(&record, time, flow);
            }
            last.emit(record, time, flow);
        }
    }

    fn emit_borrowed(&mut self, record: &T, time: Timestamp, flow: &mut Flow) {
        for next in &mut self.0 {
            next.emit_borrowed(record, time, flow);
        }
    }
}

impl<T> Outlet for Tee<T> {
    fn apply(&mut self, command: &mut StepCommand<'_>) {
        for next in &mut self.0 {
            next.apply(command);
        }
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
    fn apply(&mut self, command: &mut StepCommand<'_>) {
        match command {
            StepCommand::Begin(flow) => self.0.apply(&mut StepCommand::Mark(Mark::Idle, flow)),
            StepCommand::Mark(Mark::Watermark(_) | Mark::Idle | Mark::Active, _) => {}
            command => self.0.apply(command),
        }
    }
}
