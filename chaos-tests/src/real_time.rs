//! A run's clients in real time, for a job on threads or in another process.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::future::{Either, join_all, select};
use standfast::internal::{self, NewRequest, Operation, Packet};
use standfast::{Error, Handle};

use crate::Chaos;
use crate::client_io::{Judge, Order};
use crate::suite::Subject;

const TIME_LIMIT: Duration = Duration::from_secs(120);

/// Gives `job` a request. An end goes to every task of its operator.
pub(crate) async fn relay(
    job: &Handle,
    operator: Arc<str>,
    request: NewRequest,
    timeout: Option<Duration>,
) -> Result<Packet, Error> {
    if request.is_end() {
        let tasks = job.tasks().await?.iter().filter(|task| task.operator() == &*operator).count();
        for group in (1..tasks).map(|index| internal::first_group(index, tasks)) {
            internal::ask(job, operator.clone(), NewRequest::new(group, Operation::End), timeout)
                .await?;
        }
    }
    internal::ask(job, operator, request, timeout).await
}

/// Runs `trial`, and beside it the clients, whose requests go to `send`. When those are done, services are ended.
/// It fails if the clients find a fault, or if time runs out.
pub(crate) fn run_with_clients<T>(
    (suite, subject): (&Chaos, &Subject),
    mut send: impl FnMut(Order),
    trial: impl Future<Output = T>,
    has_finished: impl FnOnce(&T) -> bool,
) -> Result<T, String> {
    let (mut work, mut judges) = (Vec::new(), Vec::<Judge>::new());
    for cast in subject.casts(suite) {
        work.push(cast.work);
        judges.push(cast.judge);
    }
    let clients = async {
        join_all(work).await;
        loop {
            for service in subject.graph.services() {
                subject
                    .io
                    .ask(&service, NewRequest::new(0, Operation::End), Some(Duration::from_secs(1)))
                    .await;
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    let pump = async {
        while subject.conditions.now().violation.is_none() {
            for order in subject.io.take_orders() {
                send(order);
            }
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    };
    let both = async {
        match select(pin!(trial), select(pin!(clients), pin!(pump))).await {
            Either::Left((outcome, _)) => Some(outcome),
            Either::Right(_) => None,
        }
    };
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .map_err(|error| error.to_string())?;
    let outcome =
        runtime.block_on(async { tokio::time::timeout(TIME_LIMIT, both).await }).ok().flatten();
    subject.conditions.now().violation.take().map_or(Ok(()), Err)?;
    let has_finished = outcome.as_ref().is_some_and(has_finished);
    judges.into_iter().try_for_each(|judge| judge(has_finished))?;
    outcome.ok_or_else(|| format!("the job did not finish in {TIME_LIMIT:?}"))
}
