//! A job that is being built.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use parking_lot::Mutex;

use super::operators::add_service;
use super::{Draft, Stream};
use crate::api::handles::{Input, Service};
use crate::api::router_cell::RouterCell;
use crate::api::running::{Feeder, Running};
use crate::base::config::Config;
use crate::base::data::{Data, Key};
use crate::base::error::Result;
use crate::base::event::{DeadLetter, Event};
use crate::dataflow::builtin::Answering;
use crate::dataflow::endpoint::Source;
use crate::dataflow::graph::{Graph, Plan, Vertex, VertexKind, Wire};
use crate::dataflow::operator::Handler;
use crate::dataflow::shape::Role;
use crate::dataflow::state::State;
use crate::driver::Hook;

/// Actors and pipelines, before they start.
///
/// Every actor, source, operator and sink has a name, which identifies its state across restarts.
///
/// ```
/// use standfast::{Config, IterSource, Job, block_on};
///
/// let job = Job::new("greetings");
/// let names = job.source("names", IterSource::new(["ada".to_owned()]));
/// let greetings = names.map(|name| format!("hello, {name}")).output("greetings");
/// let _running = block_on(job.start(Config::new()))?;
/// assert_eq!(block_on(greetings.into_vec())?, ["hello, ada"]);
/// # Ok::<(), standfast::Error>(())
/// ```
pub struct Job {
    pub(super) draft: Draft,
    hooks: Mutex<Vec<Hook>>,
    feeders: Mutex<Vec<Arc<dyn Feeder>>>,
}

impl Job {
    /// An empty job. A store belongs to the job whose name it first saw.
    pub fn new(name: &str) -> Self {
        let draft = Draft::default();
        name.clone_into(&mut draft.0.lock().name);
        Self { draft, hooks: Mutex::default(), feeders: Mutex::default() }
    }

    /// A stream of what `source` gives.
    pub fn source<S: Source>(&self, name: &str, source: S) -> Stream<S::Record> {
        let timed = source.has_event_time();
        self.draft.0.lock().timed |= timed;
        self.draft.add(Vertex::source(name, source), timed)
    }

    /// A handle for pushing records in, and the stream of those records.
    pub fn input<T: Data>(&self, name: &str) -> (Input<T>, Stream<T>) {
        let (input, pushed) = Input::new(name, self.draft.1.clone());
        self.draft.0.lock().ports.push(pushed.clone());
        self.feeders.lock().push(pushed.clone());
        (input, self.draft.add(Vertex::pushed(name, pushed), false))
    }

    /// A keyed operator that answers each message with what `function` returns, given the state
    /// of the message's key. See [`Service`] for an example.
    ///
    /// The stream has each new answer with its key. It may be left unused. A job with a service
    /// runs until it is stopped.
    pub fn service<K: Key, M: Data, S: Data + Default, A: Data>(
        &self,
        name: &str,
        function: impl Fn(M, State<'_, S>) -> A + Send + Sync + 'static,
    ) -> (Service<K, M, A>, Stream<(K, A)>) {
        self.serve(name, Answering(function, PhantomData))
    }

    /// As [`Self::service`], for an operator of your own, with maps, lists and timers. No stream
    /// leads to it; for that, use [`Keyed::serve`](crate::Keyed::serve).
    #[expect(clippy::type_complexity, reason = "it is what the caller gets")]
    pub fn serve<H: Handler>(
        &self,
        name: &str,
        handler: H,
    ) -> (Service<H::Key, H::Request, H::Answer>, Stream<H::Out>) {
        add_service(Stream::new(self.draft.clone(), Vec::new(), false), name, handler, None)
    }

    /// The records that tasks set aside under [`Poison::DeadLetter`](crate::Poison::DeadLetter),
    /// each exactly once. Its task is named `dead-letters`.
    ///
    /// ```
    /// # use standfast::{Config, Job, JsonLinesSource, Poison, block_on};
    /// # let job = Job::new("example");
    /// let numbers = job.source("numbers", JsonLinesSource::<u32>::embedded("n", "1\ntwo\n3\n"));
    /// numbers.for_each("print", |n| println!("{n}"));
    /// let letters = job.dead_letters().map(|letter| letter.record).output("letters");
    /// let _running = block_on(job.start(Config::new().poison(Poison::DeadLetter)))?;
    /// assert_eq!(block_on(letters.into_vec())?, ["two"]);
    /// # Ok::<(), standfast::Error>(())
    /// ```
    pub fn dead_letters(&self) -> Stream<DeadLetter> {
        let mut graph = self.draft.0.lock();
        let collector = graph.letters.unwrap_or_else(|| {
            let kind = VertexKind::Head(Role::Relay, VertexKind::relay::<DeadLetter>());
            graph.add(Vertex::new::<DeadLetter>(
                "dead-letters",
                kind,
                &[],
                Wire::forward::<DeadLetter>(),
            ))
        });
        graph.letters = Some(collector);
        Stream::new(self.draft.clone(), vec![collector], false)
    }

    /// States the version of the program, which is 0 otherwise. Raise it with every deploy to a cluster.
    ///
    /// Tasks run only on nodes of one version. As nodes are restarted with a higher one, the job moves
    /// to them, even to another graph. A program refuses state that a higher version has written.
    ///
    /// ```
    /// let job = standfast::Job::new("bank").version(7);
    /// ```
    #[must_use]
    pub fn version(self, version: u32) -> Self {
        self.draft.0.lock().version = version;
        self
    }

    /// Calls `hook` with every [`Event`], in order, from the very start.
    ///
    /// Hooks run on a thread of their own, so a slow or panicking one does not harm the job. One
    /// that falls 1,024 events behind is told how many it missed.
    pub fn on_event(&self, hook: impl FnMut(&Event) + Send + 'static) {
        self.hooks.lock().push(Box::new(hook));
    }

    /// Starts the job on threads of its own, from what its store holds. It returns once every task
    /// is running.
    ///
    /// It can be awaited in any runtime, or in [`block_on`](crate::block_on). Cancelling it
    /// abandons the job.
    ///
    /// # Errors
    /// If the graph or the settings have a mistake, or if the store cannot be opened, is damaged,
    /// or holds state that does not fit the job. [`Error::kind`](crate::Error::kind) says which.
    pub async fn start(mut self, config: Config) -> Result<Running> {
        let hooks = std::mem::take(self.hooks.get_mut());
        let feeders = std::mem::take(self.feeders.get_mut());
        let graph = Arc::new(self.take_graph());
        let launched = Plan::new(graph.clone(), config)
            .and_then(|plan| Running::launch(plan, hooks, feeders, None))
            .map(crate::api::steering::serve);
        self.draft.1.connect(
            launched.as_ref().map(|running| running.router().clone()).map_err(Clone::clone),
        );
        let closing = |error: &_| graph.ports.iter().for_each(|port| port.close(Some(error)));
        launched.inspect_err(closing)?.started().await
    }

    pub(crate) fn router(&self) -> &RouterCell {
        &self.draft.1
    }

    pub(crate) fn take_graph(&self) -> Graph {
        self.add_sequencer();
        let mut graph = self.draft.0.lock();
        // Streams may outlive the start. What is done with them then goes nowhere.
        let husk = Graph { vertices: graph.vertices.clone(), ..Graph::default() };
        std::mem::replace(&mut graph, husk)
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        let never_started = crate::Error::stopped();
        for port in &self.take_graph().ports {
            port.close(Some(&never_started));
        }
        self.draft.1.connect(Err(never_started));
    }
}

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.draft.0.lock().fmt(f)
    }
}
