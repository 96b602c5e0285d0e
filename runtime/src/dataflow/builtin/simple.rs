//! The operators that need no time.

use std::marker::PhantomData;

use crate::base::data::{Data, Key};
use crate::dataflow::operator::{Context, Handler, Operator};
use crate::dataflow::state::State;

pub(crate) struct StatefulMap<F, K, T, S, U>(
    pub(crate) F,
    pub(crate) PhantomData<fn(K, T, S) -> U>,
);

impl<F, K: Key, T: Data, S: Data + Default, U: Data> Operator for StatefulMap<F, K, T, S, U>
where
    F: Fn(T, State<'_, S>) -> U + Send + Sync + 'static,
{
    type Key = K;
    type In = T;
    type Out = U;
    type State = S;

    #[inline]
    fn process(&self, record: T, cx: &mut Context<'_, Self>) {
        let output = (self.0)(record, cx.state());
        cx.emit(output);
    }
}

/// A function as a service, which emits each answer with its key.
pub(crate) struct Answering<F, K, M, S, A>(pub(crate) F, pub(crate) PhantomData<fn(K, M, S) -> A>);

impl<F, K: Key, M: Data, S: Data + Default, A: Data> Operator for Answering<F, K, M, S, A>
where
    F: Send + Sync + 'static,
{
    type Key = K;
    type In = ();
    type Out = (K, A);
    type State = S;

    /// No stream leads to it.
    fn process(&self, (): (), _: &mut Context<'_, Self>) {}
}

impl<F, K: Key, M: Data, S: Data + Default, A: Data> Handler for Answering<F, K, M, S, A>
where
    F: Fn(M, State<'_, S>) -> A + Send + Sync + 'static,
{
    type Request = M;
    type Answer = A;

    fn handle(&self, request: M, cx: &mut Context<'_, Self>) -> A {
        let answer = (self.0)(request, cx.state());
        cx.emit((cx.key().clone(), answer.clone()));
        answer
    }
}

pub(crate) struct Deduplicate<K, T>(pub(crate) PhantomData<fn(K, T)>);

impl<K: Key, T: Data> Operator for Deduplicate<K, T> {
    type Key = K;
    type In = T;
    type Out = T;
    type State = bool;

    fn process(&self, record: T, cx: &mut Context<'_, Self>) {
        self.process_borrowed(&record, cx);
    }

    fn process_borrowed(&self, record: &T, cx: &mut Context<'_, Self>) {
        if !*cx.state() {
            *cx.state() = true;
            cx.emit(record.clone());
        }
    }
}
