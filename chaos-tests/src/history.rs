//! Whether what clients saw of transactions, messages and reads is strictly serializable.

use std::fmt::{self, Debug};
use std::sync::Arc;

use parking_lot::Mutex;
use serde::Serialize;
use standfast::Error;

use crate::client_io::is_unknown;
use crate::linearize::{Span, linearize};

/// So many operations around the one that fits nowhere are shown.
const MOST_SHOWN: usize = 30;

/// Changes the model, and says whether that gave what the client saw.
type Step<S> = Arc<dyn Fn(&mut S) -> bool + Send + Sync>;

struct Operation<S> {
    span: Span,
    text: String,
    step: Step<S>,
}

/// What clients have asked of a job and seen, to be checked against a model `S` of all its state.
///
/// The check looks for one order of all operations, each at an instant between its call and its return, in which
/// the model gives every answer that was seen. That is strict serializability. The search is quick for
/// some hundreds of operations by up to about eight clients at a time.
///
/// ```
/// use standfast::{Job, State};
/// use standfast_chaos::{Chaos, History, retry};
///
/// let suite = Chaos::with_client(|| {
///     let job = Job::new("counter");
///     let (sums, _) = job.service("sums", |more: u32, mut sum: State<u32>| { *sum += more; *sum });
///     let client = async move {
///         let history = History::<u32>::default();
///         let add = async |more: u32| {
///             let request = retry(|| sums.ask('a', more).once(more.to_string()));
///             history.record(more, request, move |sum| { *sum += more; *sum }).await
///         };
///         futures::future::try_join_all((1..=5).map(add)).await?;
///         Ok(history.check()?)
///     };
///     (job, client)
/// });
/// suite.seeds(0..5).run()?;
/// # Ok::<(), standfast_chaos::Violation>(())
/// ```
#[derive(Default)]
pub struct History<S> {
    /// With a clock that counts calls and returns.
    operations: Mutex<(u64, Vec<Option<Operation<S>>>)>,
}

impl<S: Clone + Default + Serialize + 'static> History<S> {
    /// Awaits `request`, and notes it under `name`. `model` does the same to the model, and gives the answer that is due.
    ///
    /// A request that fails with `Timeout` or `Stopped`, or is dropped, may take effect at any later time or never.
    /// One that fails otherwise must have had no effect.
    pub async fn record<A: Clone + Debug + PartialEq + Send + Sync + 'static>(
        &self,
        name: impl Debug,
        request: impl Future<Output = Result<A, Error>>,
        model: impl Fn(&mut S) -> A + Send + Sync + 'static,
    ) -> Result<A, Error> {
        let (model, name) = (Arc::new(model), format!("{name:?}"));
        let (place, called) = {
            let ((clock, all), model) = (&mut *self.operations.lock(), model.clone());
            *clock += 1;
            let step: Step<S> = Arc::new(move |state| (model(state), true).1);
            all.push(Some(Operation {
                span: (*clock, None),
                text: format!("[{clock}..] {name} -> unknown"),
                step,
            }));
            (all.len() - 1, *clock)
        };
        let outcome = request.await;
        let (clock, all) = &mut *self.operations.lock();
        *clock += 1;
        match outcome.clone() {
            Ok(seen) => {
                let text = format!("[{called}..{clock}] {name} -> {seen:?}");
                let step: Step<S> = Arc::new(move |state| model(state) == seen);
                all[place] = Some(Operation { span: (called, Some(*clock)), text, step });
            }
            Err(error) if is_unknown(&error) => {}
            Err(_) => all[place] = None,
        }
        outcome
    }

    /// Fails unless there is such an order. The message shows the operation that found no place, and those around it.
    pub fn check(&self) -> Result<(), String> {
        let operations = self.operations.lock();
        let all = Vec::from_iter(operations.1.iter().flatten());
        let spans = Vec::from_iter(all.iter().map(|it| it.span));
        let found = linearize(&spans, |state: &S, operation| {
            let mut after = state.clone();
            (all[operation].step)(&mut after).then_some(after)
        });
        found.map_err(|misfit| {
            let around = all.iter().skip(misfit.saturating_sub(MOST_SHOWN / 2)).take(MOST_SHOWN);
            let lines = Vec::from_iter(around.map(|it| &*it.text)).join("\n  ");
            format!(
                "the history is not strictly serializable: no order explains {}\n  {lines}",
                all[misfit].text
            )
        })
    }
}

impl<S> Debug for History<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("History").field("operations", &self.operations.lock().1.len()).finish()
    }
}

#[cfg(test)]
mod tests {
    use futures::executor::block_on;
    use standfast::ErrorKind;

    use super::*;

    /// A move of one from the first number to the second that ends so, and then a read of both.
    fn check(moved: Result<(), ErrorKind>, seen: [i8; 2]) -> Result<(), String> {
        let history = History::<[i8; 2]>::default();
        let moved = async { moved.map_err(|kind| standfast::internal::error(kind, "no")) };
        let _ = block_on(history.record("move", moved, |it| *it = [it[0] - 1, it[1] + 1]));
        block_on(history.record("read", async { Ok(seen) }, |it| *it)).unwrap();
        history.check()
    }

    #[test]
    fn a_read_sees_all_of_what_was_answered_none_of_what_failed_and_never_half() {
        let fits = |moved| [[-1, 1], [0, 0], [-1, 0]].map(|seen| check(moved, seen).is_ok());
        assert_eq!(fits(Ok(())), [true, false, false]);
        assert_eq!(fits(Err(ErrorKind::Timeout)), [true, true, false]);
        assert_eq!(fits(Err(ErrorKind::Operator)), [false, true, false]);
        assert!(check(Ok(()), [0, 0]).unwrap_err().contains("explains [3..4] \"read\" -> [0, 0]"));
    }
}
