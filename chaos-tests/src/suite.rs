//! A user's job, the stand-ins for its connectors, and what must hold of its output.

use std::any::Any;
use std::fmt;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use parking_lot::Mutex;
use serde::Serialize;
use standfast::internal::{self, Graph, Plan};
use standfast::{Config, Data, Failure, Job, JsonLinesSink, Key, Mode, Transactional};

use crate::client_io::{Cast, ClientIo};
use crate::conditions::SharedConditions;
use crate::feed::Feed;
use crate::recorder::{Picky, Recorder, Refusal};
use crate::scenario::Leanings;
use crate::{Clients, Outputs, Scenario, Summary, Violation};

/// Reads what a sink has committed.
type Collect = Box<dyn Fn() -> Result<Box<dyn Any>, String>>;
/// Puts one stand-in into these graphs. A sink writes below the folder, if one is given.
type Swap = Box<
    dyn Fn(&mut [Graph], &SharedConditions, Option<&Path>) -> standfast::Result<Option<Collect>>
        + Send
        + Sync,
>;
/// The user's own client, which has the handles of one job.
type Client = BoxFuture<'static, Result<(), Box<dyn std::error::Error + Send + Sync>>>;
type Build = Box<dyn Fn() -> (Job, Option<Client>) + Send + Sync>;
type Check = Box<dyn Fn(&Outputs) -> Result<(), String> + Send + Sync>;
/// A sink's records as text, by digest.
type Describe = fn(&Outputs, &str) -> Vec<(u64, String)>;

/// A chaos suite for one job.
///
/// Swap every source and sink by name, then [`run`](Self::run). Without a [`check`](Self::check),
/// each sink must commit the same records as in a run without faults, in any order. That suits a
/// job whose results do not depend on the order in which streams merge, or on the clock.
#[must_use = "a suite does nothing until it is run"]
pub struct Chaos {
    /// The job, and perhaps the one that it is upgraded to.
    builds: Vec<Build>,
    pub(crate) has_client: bool,
    swaps: Vec<(String, Swap)>,
    pub(crate) describers: Vec<(String, Describe)>,
    pub(crate) check: Option<Check>,
    pub(crate) casts: Vec<Box<dyn Fn(ClientIo) -> Cast + Send + Sync>>,
    /// The inputs that clients push into, and the readers that they read.
    pub(crate) pushed: Vec<String>,
    pub(crate) read: Vec<String>,
    /// Whether the check also suits a run that rightly ended early.
    pub(crate) checks_partial_output: bool,
    /// In virtual time.
    pub(crate) timeout: Duration,
    /// Ends the runs that are under way, once nobody wants their results.
    pub(crate) is_moot: Arc<AtomicBool>,
    /// That of nodes, unless a scenario names one. The longer a job lasts, the more its beats cost.
    pub(crate) failure_timeout: Duration,
    configure: Box<dyn Fn(Config) -> Config + Send + Sync>,
    pub(crate) seeds: Range<u64>,
    pub(crate) modes: Vec<Mode>,
    pub(crate) leanings: Leanings,
}

/// The job with its stand-ins, for one run.
pub(crate) struct Subject {
    pub(crate) graph: Graph,
    pub(crate) upgrade: Option<Graph>,
    pub(crate) conditions: SharedConditions,
    sinks: Vec<(String, Collect)>,
    pub(crate) io: ClientIo,
    /// The user's client, and after that a wait until the job's actors are idle.
    client: Mutex<Option<BoxFuture<'static, ()>>>,
}

impl Subject {
    /// All clients of the run.
    pub(crate) fn casts(&self, suite: &Chaos) -> Vec<Cast> {
        let own = self.client.lock().take();
        let own =
            own.map(|work| Cast { work, watch: async {}.boxed(), judge: Box::new(|_| Ok(())) });
        suite.casts.iter().map(|cast| cast(self.io.clone())).chain(own).collect()
    }

    pub(crate) fn outputs(&self, report: Option<standfast::Report>) -> Result<Outputs, String> {
        let sinks = self.sinks.iter().map(|(name, collect)| Ok((name.clone(), collect()?)));
        Ok(Outputs { sinks: sinks.collect::<Result<_, String>>()?, report })
    }
}

/// What one run came to.
pub(crate) struct Run {
    pub(crate) summary: Summary,
    pub(crate) outputs: Result<Outputs, String>,
    pub(crate) timeline: Vec<String>,
}

impl Chaos {
    /// A suite for the job that `build` makes. It is called once for each run.
    pub fn new(build: impl Fn() -> Job + Send + Sync + 'static) -> Self {
        Self::of(Box::new(move || (build(), None)), false)
    }

    /// A suite for a job with actors or services, and a client of your own. `build` is called once for each
    /// run. It makes the job, and a future that uses the job's handles while the faults strike.
    ///
    /// The run fails if that returns an error or panics, so let it end by checking your invariants. Each request
    /// goes to another node, and should be [repeated](crate::retry) if its outcome is unknown. Run several clients
    /// at once by joining their futures. The job ends when the client has, and its actors are idle.
    ///
    /// ```
    /// use standfast::{Job, State};
    /// use standfast_chaos::{Chaos, retry};
    ///
    /// let suite = Chaos::with_client(|| {
    ///     let job = Job::new("counter");
    ///     let (counts, _) = job.service("counts", |(): (), mut count: State<u32>| { *count += 1; *count });
    ///     let client = async move {
    ///         for n in 1..=20 {
    ///             assert_eq!(retry(|| counts.ask('a', ()).once(n.to_string())).await?, n);
    ///         }
    ///         Ok(())
    ///     };
    ///     (job, client)
    /// });
    /// suite.seeds(0..5).run()?;
    /// # Ok::<(), standfast_chaos::Violation>(())
    /// ```
    pub fn with_client<F>(build: impl Fn() -> (Job, F) + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<(), Box<dyn std::error::Error + Send + Sync>>> + Send + 'static,
    {
        let build = move || {
            let (job, client) = build();
            (job, Some(client.boxed()))
        };
        Self::of(Box::new(build), true)
    }

    fn of(build: Build, has_client: bool) -> Self {
        Self {
            builds: vec![build],
            has_client,
            swaps: Vec::new(),
            describers: Vec::new(),
            check: None,
            casts: Vec::new(),
            pushed: Vec::new(),
            read: Vec::new(),
            checks_partial_output: false,
            timeout: Duration::from_secs(3000),
            is_moot: Arc::default(),
            failure_timeout: Duration::from_millis(50),
            configure: Box::new(|config| config),
            seeds: 0..100,
            modes: Mode::ALL.to_vec(),
            leanings: Leanings::default(),
        }
    }

    /// Puts `records` in the place of the source or input `name`.
    pub fn source<T: Data>(self, name: &str, records: impl IntoIterator<Item = T>) -> Self {
        let records: Arc<[T]> = records.into_iter().collect();
        self.swap(name, move |name, graphs, conditions, _| {
            let feed = || Feed { records: records.clone(), conditions: conditions.clone() };
            having(graphs, name)
                .try_for_each(|graph| graph.swap_source(name, feed()))
                .map(|()| None)
        })
    }

    /// Puts a transactional sink, whose records are in [`Outputs`], in the place of the sink,
    /// output or reader `name`.
    pub fn sink<T: Data>(self, name: &str) -> Self {
        self.picky_sink::<T>(name, None)
    }

    /// As [`Self::sink`]. Unless it writes files, it refuses what `refusal` says.
    pub(crate) fn picky_sink<T: Data>(
        mut self,
        name: &str,
        refusal: Option<fn(&T) -> Option<Refusal>>,
    ) -> Self {
        let describe: Describe =
            |outputs, name| outputs.of::<T>(name).iter().map(describe).collect();
        self.describers.push((name.to_owned(), describe));
        self.swap(name, move |name, graphs, conditions, folder| {
            if let Some(folder) = folder.map(|folder| folder.join(name)) {
                having(graphs, name).try_for_each(|graph| {
                    graph.swap_sink::<T>(name, JsonLinesSink::new(&folder))
                })?;
                return Ok(Some(Box::new(move || read_lines::<T>(&folder))));
            }
            let recorder = Recorder::<T>::new(conditions.clone());
            let books = recorder.books.clone();
            having(graphs, name).try_for_each(|graph| match refusal {
                Some(refusal) => graph.swap_sink(name, Picky(recorder.clone(), refusal)),
                None => graph.swap_sink(name, Transactional::new(recorder.clone())),
            })?;
            Ok(Some(Box::new(move || Ok(Box::new(books.lock().visible.clone())))))
        })
    }

    /// Has `clients` ask a service. When they are done it ends, so that the job can.
    ///
    /// What a service emits depends on the order of its requests. So with clients, sinks are judged
    /// only by a [`check`](Self::check).
    pub fn clients<K: Key, M: Data, A: Data, S: Data + Default>(
        mut self,
        clients: Clients<K, M, A, S>,
    ) -> Self {
        let clients = Arc::new(clients);
        self.casts.push(Box::new(move |io| clients.clone().cast(io)));
        self
    }

    /// Puts `call` in the place of the function of the async operator `name`. It returns at a
    /// seeded time. A function that is not stubbed runs on a paused tokio clock; real I/O in one
    /// voids replay.
    pub fn stub<T: Data, U: Data>(
        self,
        name: &str,
        call: impl Fn(T) -> Result<U, Failure> + Clone + Send + Sync + 'static,
    ) -> Self {
        self.swap(name, move |name, graphs, conditions, _| {
            let swapped = having(graphs, name).try_for_each(|graph| {
                let (call, conditions) = (call.clone(), conditions.clone());
                graph.swap_call(name, move |record, _| {
                    let (outcome, conditions) = (call(record), conditions.clone());
                    Box::pin(async move {
                        conditions.linger(4).await;
                        outcome
                    })
                })
            });
            swapped.map(|()| None)
        })
    }

    /// Has every seed upgrade the running job to the one that `build` makes, among its other faults.
    /// The suite then also fails if that cannot take over the state.
    ///
    /// Both get the same stand-ins, and the output is judged as ever. So if the new job is meant to give
    /// other results, give a [`check`](Self::check). Only the simulator upgrades.
    pub fn upgrade_to(mut self, build: impl Fn() -> Job + Send + Sync + 'static) -> Self {
        self.builds.truncate(1);
        self.builds.push(Box::new(move || (build(), None)));
        self.leanings.upgrades = true;
        self
    }

    fn swap(
        mut self,
        name: &str,
        swap: impl Fn(
            &str,
            &mut [Graph],
            &SharedConditions,
            Option<&Path>,
        ) -> standfast::Result<Option<Collect>>
        + Send
        + Sync
        + 'static,
    ) -> Self {
        let own = name.to_owned();
        self.swaps.push((
            own.clone(),
            Box::new(move |graph, conditions, to| swap(&own, graph, conditions, to)),
        ));
        self
    }

    /// What must hold of every finished run, instead of equalling a run without faults. It may
    /// return an error, or panic.
    pub fn check(
        mut self,
        check: impl Fn(&Outputs) -> Result<(), String> + Send + Sync + 'static,
    ) -> Self {
        self.check = Some(Box::new(check));
        self
    }

    /// Has the last word on the settings that a seed picks.
    pub fn configure(
        mut self,
        configure: impl Fn(Config) -> Config + Send + Sync + 'static,
    ) -> Self {
        self.configure = Box::new(configure);
        self
    }

    /// The seeds to run. The default is `0..100`.
    pub fn seeds(mut self, seeds: Range<u64>) -> Self {
        self.seeds = seeds;
        self
    }

    /// The modes that seeds pick from. The default is all, which needs deterministic operators.
    pub fn modes(mut self, modes: impl IntoIterator<Item = Mode>) -> Self {
        self.modes = modes.into_iter().collect();
        self
    }

    pub(crate) fn scenario(&self, seed: u64) -> Result<Scenario, Violation> {
        if self.modes.is_empty() {
            return Err(Violation::new("the suite has no mode to pick from"));
        }
        let graph = Arc::new(self.subject(seed, None)?.graph);
        let plan = Plan::new(graph, self.config(&toml::Table::new())?)?;
        Ok(Scenario::generate(seed, &plan, &self.modes, self.leanings))
    }

    pub(crate) fn subject(&self, seed: u64, folder: Option<&Path>) -> Result<Subject, Violation> {
        let (conditions, mut sinks) = (SharedConditions::new(seed), Vec::new());
        let (io, mut graphs, mut work) = (ClientIo::new(conditions.clone()), Vec::new(), None);
        for (job, client) in self.builds.iter().map(|build| build()) {
            let (graph, idle) = internal::graph_with(job, io.transport());
            // Of two programs, only the first has a client, and only it is sure to run.
            if graphs.is_empty() && (client.is_some() || graph.has_actors()) {
                work = Some(run_client(client, io.clone()).then(|()| idle).boxed());
            }
            graphs.push(graph);
        }
        for (name, swap) in &self.swaps {
            sinks.extend(
                swap(&mut graphs, &conditions, folder)?.map(|collect| (name.clone(), collect)),
            );
        }
        let known = self.swaps.iter().map(|(name, _)| name).chain(&self.pushed).chain(&self.read);
        let is_swapped = |name: &String| known.clone().any(|known| known == name);
        match graphs.iter().flat_map(Graph::connectors).find(|name| !is_swapped(name)) {
            Some(name) => {
                Err(Violation::new(format!("swap `{name}` too, with `source` or `sink`")))
            }
            None => {
                let (graph, client) = (graphs.remove(0), Mutex::new(work));
                Ok(Subject { graph, upgrade: graphs.pop(), conditions, sinks, io, client })
            }
        }
    }

    pub(crate) fn config(&self, settings: &toml::Table) -> standfast::Result<Config> {
        let config = Config::from_toml(&settings.to_string())?;
        Ok((self.configure)(config.max_restarts(200)))
    }
}

async fn run_client(client: Option<Client>, io: ClientIo) {
    let Some(client) = client else { return };
    match std::panic::AssertUnwindSafe(client).catch_unwind().await {
        Ok(Ok(())) => {}
        Ok(Err(error)) => io.complain(format!("the client failed: {error}")),
        Err(panic) => {
            let text = panic
                .downcast_ref::<String>()
                .map(String::as_str)
                .or_else(|| panic.downcast_ref::<&str>().copied());
            io.complain(format!("the client panicked: {}", text.unwrap_or_default()));
        }
    }
}

/// The graphs that have a part of this name, or else all, which will say that they lack it.
fn having<'a>(graphs: &'a mut [Graph], name: &'a str) -> impl Iterator<Item = &'a mut Graph> {
    let is_known = graphs.iter().any(|graph| graph.has(name));
    graphs.iter_mut().filter(move |graph| !is_known || graph.has(name))
}

fn describe(record: &impl Serialize) -> (u64, String) {
    (internal::digest(record), serde_json::to_string(record).unwrap_or_else(|_| "a record".into()))
}

impl fmt::Debug for Chaos {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Chaos")
            .field("seeds", &self.seeds)
            .field("modes", &self.modes)
            .finish_non_exhaustive()
    }
}

/// The records that a file sink has published, as a `Vec<T>`.
fn read_lines<T: Data>(folder: &Path) -> Result<Box<dyn Any>, String> {
    let read = || -> std::io::Result<Vec<T>> {
        let mut files = std::fs::read_dir(folder)?
            .map(|it| Ok(it?.path()))
            .collect::<std::io::Result<Vec<PathBuf>>>()?;
        files.retain(|file| file.extension().is_some_and(|extension| extension == "jsonl"));
        files.sort();
        let mut records = Vec::new();
        for file in files {
            for line in std::fs::read_to_string(file)?.lines() {
                records.push(serde_json::from_str(line)?);
            }
        }
        Ok(records)
    };
    Ok(Box::new(read().map_err(|error| format!("{}: {error}", folder.display()))?))
}
