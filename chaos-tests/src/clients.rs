//! Clients that ask a service, retry and read, and the check of what they saw.

use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::{join_all, select};
use parking_lot::Mutex;
use serde::Serialize;
use standfast::internal::{NewRequest, Packet, digest};
use standfast::{Data, Error, ErrorKind, Key};

use crate::client_io::{Cast, ClientIo};
use crate::linearize::{Span, linearize};

const ASKERS: usize = 4;
const READERS: usize = 3;
/// Each request of unknown outcome multiplies the orders that the check may have to try.
const MOST_UNKNOWN_FOR_A_KEY: usize = 2;

type Model<M, A, S> = Arc<dyn Fn(M, &mut S) -> A + Send + Sync>;
/// Whether what a read found is this state of the model, and what it found.
type View<S> = Arc<dyn Fn(&S, &Packet) -> (bool, String) + Send + Sync>;
type Witness<K, A> = Arc<dyn Fn(&K, &A) + Send + Sync>;

/// Simulated clients of one service, for [`Chaos::clients`](crate::Chaos::clients).
///
/// Several of them send the requests at once, each time on another node. Most requests have a
/// request key, and are retried until they are answered, and sometimes after that. The rest are
/// sent once. What each key's clients saw must be linearizable under the model.
///
/// ```
/// use standfast::{Job, State};
/// use standfast_chaos::{Chaos, Clients};
///
/// fn pay(amount: i64, balance: &mut i64) -> bool {
///     let accepted = *balance + amount >= 0;
///     *balance += if accepted { amount } else { 0 };
///     accepted
/// }
///
/// fn job() -> Job {
///     let job = Job::new("bank");
///     let _ = job.service::<u8, _, _, _>("accounts", |amount, mut it: State<i64>| pay(amount, &mut it));
///     job
/// }
///
/// let payments = (0..40u8).map(|n| (n % 3, i64::from(n % 7) * 10 - 25));
/// let clients = Clients::new("accounts", payments, pay).reading(|balance| *balance);
/// let summary = Chaos::new(job).clients(clients).seeds(0..20).run()?;
/// assert!(summary.failovers > 0 && summary.answers > 0);
/// # Ok::<(), standfast_chaos::Violation>(())
/// ```
#[must_use = "clients do nothing until a suite has them"]
pub struct Clients<K, M, A, S> {
    service: String,
    requests: Vec<(K, M)>,
    model: Model<M, A, S>,
    view: Option<View<S>>,
    /// Hears of every answer.
    pub(crate) witness: Option<Witness<K, A>>,
}

/// A request, or a read of its key.
struct Operation {
    request: usize,
    is_read: bool,
    span: Span,
    outcome: Option<Result<Packet, Error>>,
}

#[derive(Default)]
struct History {
    operations: Vec<Operation>,
    /// Counts calls and returns.
    clock: u64,
}

impl History {
    fn call(&mut self, request: usize, is_read: bool) -> usize {
        self.clock += 1;
        self.operations.push(Operation {
            request,
            is_read,
            span: (self.clock, None),
            outcome: None,
        });
        self.operations.len() - 1
    }

    fn finish(&mut self, operation: usize, outcome: Result<Packet, Error>) {
        self.clock += 1;
        let operation = &mut self.operations[operation];
        (operation.span.1, operation.outcome) = (Some(self.clock), Some(outcome));
    }
}

impl<K: Key, M: Data, A: Data, S: Data + Default> Clients<K, M, A, S> {
    /// Clients that send `service` these keys and messages. `model` says what one key's answers
    /// should be, from a state of its own. Where the handler panics, so must the model.
    pub fn new(
        service: &str,
        requests: impl IntoIterator<Item = (K, M)>,
        model: impl Fn(M, &mut S) -> A + Send + Sync + 'static,
    ) -> Self {
        let (service, requests) = (service.to_owned(), requests.into_iter().collect());
        Self { service, requests, model: Arc::new(model), view: None, witness: None }
    }

    /// Has them read the keys too. `view` gives the operator's state for a state of the model.
    pub fn reading<T: Data + Default>(
        self,
        view: impl Fn(&S) -> T + Send + Sync + 'static,
    ) -> Self {
        let view: View<S> = Arc::new(move |state, found| match found.get::<Vec<T>>() {
            Ok(found) => {
                let found = found.first().cloned().unwrap_or_default();
                (digest(&found) == digest(&view(state)), json(&found))
            }
            Err(error) => (false, error.to_string()),
        });
        Self { view: Some(view), ..self }
    }

    pub(crate) fn cast(self: Arc<Self>, io: ClientIo) -> Cast {
        let run = Arc::new(Run { clients: self, io, history: Mutex::default() });
        let judged = run.clone();
        let work = async move {
            let left = Mutex::new(VecDeque::from_iter(0..run.clients.requests.len()));
            let askers = join_all((0..ASKERS).map(|_| run.ask_all(&left)));
            let reads = run.clients.view.is_some() && !run.clients.requests.is_empty();
            if !reads {
                return drop(askers.await);
            }
            select(askers, join_all((0..READERS).map(|_| run.read_for_ever()))).await;
            for request in run.clients.by_key().into_values().map(|requests| requests[0]) {
                while !run.read(request).await {}
            }
        };
        Cast {
            work: work.boxed(),
            watch: async {}.boxed(),
            judge: Box::new(move |_| judged.judge()),
        }
    }

    fn by_key(&self) -> BTreeMap<&K, Vec<usize>> {
        let mut all = BTreeMap::<_, Vec<_>>::new();
        for (at, (key, _)) in self.requests.iter().enumerate() {
            all.entry(key).or_default().push(at);
        }
        all
    }

    /// The state after `operation`, if its outcome fits `state`.
    fn step(&self, state: &S, operation: &Operation) -> Option<S> {
        let mut after = state.clone();
        if operation.is_read {
            let found = operation.outcome.as_ref()?.as_ref().ok()?;
            return self.view.as_ref()?(state, found).0.then_some(after);
        }
        let message = self.requests[operation.request].1.clone();
        let expected = catch_unwind(AssertUnwindSafe(|| (self.model)(message, &mut after)));
        match (expected, &operation.outcome) {
            (Ok(_), None) => Some(after),
            (Ok(expected), Some(Ok(answer))) => {
                (digest(answer.get::<A>().ok()?) == digest(&expected)).then_some(after)
            }
            (Err(_), Some(Err(error))) if error.kind() == ErrorKind::Operator => {
                Some(state.clone())
            }
            _ => None,
        }
    }

    fn outcome(&self, is_read: bool, outcome: &Result<Packet, Error>) -> String {
        match (outcome, self.view.as_ref().filter(|_| is_read)) {
            (Ok(found), Some(view)) => view(&S::default(), found).1,
            (Ok(answer), None) => answer.get::<A>().map_or_else(|error| error.to_string(), json),
            (Err(error), _) => error.to_string(),
        }
    }

    fn describe(&self, operation: &Operation) -> String {
        let Operation { request, is_read, span: (called, returned), outcome } = operation;
        let what = if *is_read { "read".to_owned() } else { json(&self.requests[*request].1) };
        match returned.zip(outcome.as_ref()) {
            Some((at, outcome)) => {
                format!("[{called}..{at}] {what} -> {}", self.outcome(*is_read, outcome))
            }
            None => format!("[{called}..] {what} -> unknown"),
        }
    }
}

fn json(value: &impl Serialize) -> String {
    serde_json::to_string(value).unwrap_or_else(|_| "a value".to_owned())
}

struct Run<K, M, A, S> {
    clients: Arc<Clients<K, M, A, S>>,
    io: ClientIo,
    history: Mutex<History>,
}

impl<K: Key, M: Data, A: Data, S: Data + Default> Run<K, M, A, S> {
    async fn send(&self, request: Result<NewRequest, Error>) -> Option<Result<Packet, Error>> {
        let timeout = Duration::from_millis([3, 15, 80][self.io.roll(3)]);
        match request {
            Ok(request) => self.io.ask(&self.clients.service, request, Some(timeout)).await,
            Err(error) => Some(Err(error)),
        }
    }

    async fn ask_all(&self, left: &Mutex<VecDeque<usize>>) {
        while let Some(request) = { left.lock().pop_front() } {
            self.io.conditions.linger(14).await;
            self.ask(request).await;
        }
    }

    async fn ask(&self, request: usize) {
        let Clients { requests, service, witness, .. } = &*self.clients;
        let (key, message) = &requests[request];
        let is_open =
            |it: &&Operation| !it.is_read && it.span.1.is_none() && requests[it.request].0 == *key;
        let open = self.history.lock().operations.iter().filter(is_open).count();
        let is_named = open >= MOST_UNKNOWN_FOR_A_KEY || self.io.roll(3) > 0;
        let name = is_named.then(|| request.to_string());
        let send = || {
            self.send(NewRequest::request(
                key.clone(),
                message.clone(),
                name.as_deref().map(str::as_bytes),
            ))
        };

        let operation = self.history.lock().call(request, false);
        let outcome = loop {
            match send().await {
                Some(outcome) => break outcome,
                None if is_named => {}
                None => return,
            }
        };
        self.history.lock().finish(operation, outcome.clone());
        if let (Some(witness), Some(Ok(answer))) = (witness, outcome.as_ref().ok().map(Packet::get))
        {
            witness(key, answer);
        }
        if is_named
            && self.io.roll(4) == 0
            && let Some(again) = send().await
        {
            let sum =
                |it: &Result<Packet, Error>| it.clone().and_then(|it| it.get::<A>().map(digest));
            if sum(&outcome) != sum(&again) {
                let [first, again] = [outcome, again].map(|it| self.clients.outcome(false, &it));
                let message = json(message);
                self.io.complain(format!(
                    "`{service}` answered {message} with {first}, and its retry with {again}"
                ));
            }
        }
    }

    /// Returns whether it was answered.
    async fn read(&self, request: usize) -> bool {
        let operation = self.history.lock().call(request, true);
        let found = self.send(NewRequest::state(self.clients.requests[request].0.clone())).await;
        found.map(|found| self.history.lock().finish(operation, found)).is_some()
    }

    async fn read_for_ever(&self) {
        loop {
            tokio::time::sleep(Duration::from_millis(1 + self.io.roll(6) as u64)).await;
            self.read(self.io.roll(self.clients.requests.len())).await;
        }
    }

    fn judge(&self) -> Result<(), String> {
        let (clients, history) = (&*self.clients, self.history.lock());
        for key in clients.by_key().into_keys() {
            let counts = |it: &&Operation| {
                clients.requests[it.request].0 == *key && (!it.is_read || it.outcome.is_some())
            };
            let operations: Vec<_> = history.operations.iter().filter(counts).collect();
            let spans: Vec<_> = operations.iter().map(|it| it.span).collect();
            linearize(&spans, |state, it| clients.step(state, operations[it])).map_err(|stuck| {
                let near = &operations[stuck.saturating_sub(8)..operations.len().min(stuck + 4)];
                let near: Vec<_> = near.iter().map(|it| clients.describe(it)).collect();
                format!(
                    "the history of key {} of `{}` is not linearizable: no order explains {}, among\n  {}",
                    json(key),
                    clients.service,
                    clients.describe(operations[stuck]),
                    near.join("\n  ")
                )
            })?;
        }
        Ok(())
    }
}

impl<K, M, A, S> fmt::Debug for Clients<K, M, A, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Clients").field("service", &self.service).finish_non_exhaustive()
    }
}
