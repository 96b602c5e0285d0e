//! A user's job, the stand-ins for its connectors, and what must hold of its output.

use std::any::Any;
use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use standfast::internal::{self, Graph, Plan};
use standfast::{Config, Data, Failure, Job, JsonLinesSink, Mode, Transactional};

use crate::feed::Feed;
use crate::recorder::Recorder;
use crate::verdict::Details;
use crate::weather::Weather;
use crate::{Outputs, Scenario, Summary, Violation, sim, threads};

/// Reads what a sink has committed.
type Collect = Box<dyn Fn() -> Result<Box<dyn Any>, String>>;
/// Puts a stand-in into a graph. A sink writes below the folder, if one is given.
type Swap = Box<
    dyn Fn(&mut Graph, &Weather, Option<&Path>) -> standfast::Result<Option<Collect>> + Send + Sync,
>;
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
    build: Box<dyn Fn() -> Job + Send + Sync>,
    swaps: Vec<(String, Swap)>,
    describers: Vec<(String, Describe)>,
    check: Option<Check>,
    /// Whether the check also suits a run that rightly ended early.
    pub(crate) checks_partial_output: bool,
    /// In virtual time.
    pub(crate) patience: Duration,
    configure: Box<dyn Fn(Config) -> Config + Send + Sync>,
    seeds: Range<u64>,
    modes: Vec<Mode>,
}

/// The job with its stand-ins, for one run.
pub(crate) struct Subject {
    pub(crate) graph: Graph,
    pub(crate) weather: Weather,
    sinks: Vec<(String, Collect)>,
}

impl Subject {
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
        Self {
            build: Box::new(build),
            swaps: Vec::new(),
            describers: Vec::new(),
            check: None,
            checks_partial_output: false,
            patience: Duration::from_secs(3000),
            configure: Box::new(|config| config),
            seeds: 0..100,
            modes: Mode::ALL.to_vec(),
        }
    }

    /// Puts `records` in the place of the source or input `name`.
    pub fn source<T: Data>(self, name: &str, records: impl IntoIterator<Item = T>) -> Self {
        let records: Arc<[T]> = records.into_iter().collect();
        self.swap(name, move |name, graph, weather, _| {
            let feed = Feed { records: records.clone(), weather: weather.clone() };
            graph.swap_source(name, feed).map(|()| None)
        })
    }

    /// Puts a transactional sink, whose records are in [`Outputs`], in the place of the sink or
    /// output `name`.
    pub fn sink<T: Data>(mut self, name: &str) -> Self {
        let describe: Describe =
            |outputs, name| outputs.of::<T>(name).iter().map(describe).collect();
        self.describers.push((name.to_owned(), describe));
        self.swap(name, |name, graph, weather, folder| {
            if let Some(folder) = folder.map(|folder| folder.join(name)) {
                graph.swap_sink::<T>(name, JsonLinesSink::new(&folder))?;
                return Ok(Some(Box::new(move || crate::processes::read_lines::<T>(&folder))));
            }
            let recorder = Recorder::<T>::new(weather.clone());
            let books = recorder.books.clone();
            graph.swap_sink(name, Transactional::new(recorder))?;
            Ok(Some(Box::new(move || Ok(Box::new(books.lock().visible.clone())))))
        })
    }

    /// Puts `call` in the place of the function of the async operator `name`. It returns at a
    /// seeded time. A function that is not stubbed runs on a paused tokio clock; real I/O in one
    /// voids replay.
    pub fn stub<T: Data, U: Data>(
        self,
        name: &str,
        call: impl Fn(T) -> Result<U, Failure> + Clone + Send + Sync + 'static,
    ) -> Self {
        self.swap(name, move |name, graph, weather, _| {
            let (call, weather) = (call.clone(), weather.clone());
            let swapped = graph.swap_call(name, move |record, _| {
                let (outcome, weather) = (call(record), weather.clone());
                Box::pin(async move {
                    weather.linger(4).await;
                    outcome
                })
            });
            swapped.map(|()| None)
        })
    }

    fn swap(
        mut self,
        name: &str,
        swap: impl Fn(&str, &mut Graph, &Weather, Option<&Path>) -> standfast::Result<Option<Collect>>
        + Send
        + Sync
        + 'static,
    ) -> Self {
        let own = name.to_owned();
        self.swaps.push((
            own.clone(),
            Box::new(move |graph, weather, to| swap(&own, graph, weather, to)),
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

    /// Runs every seed in the simulator, and stops at the first that fails.
    ///
    /// # Errors
    /// That seed, with its timeline; an operator that is not deterministic; or a job that cannot
    /// run as it is set up.
    pub fn run(&self) -> Result<Summary, Violation> {
        let clean = self.clean_run()?;
        self.probe_determinism()?;
        self.each_seed(|scenario| self.simulate(&scenario, clean.as_ref()))
    }

    /// Runs one scenario in the simulator.
    pub fn run_scenario(&self, scenario: &Scenario) -> Result<Summary, Violation> {
        let summary = self.simulate(scenario, self.clean_run()?.as_ref())?;
        match scenario.faults.len() as u64 - summary.faults {
            0 => Ok(summary),
            missed => Err(Violation::new(format!("{missed} faults of the scenario never struck"))),
        }
    }

    /// Runs every seed on real actix threads, in real time. Only faults that can be injected from
    /// outside strike, and a failure may not replay.
    pub fn run_on_threads(&self) -> Result<Summary, Violation> {
        let clean = self.clean_run()?;
        self.each_seed(|scenario| {
            self.judge(&scenario, threads::run(self, &scenario)?, clean.as_ref())
        })
    }

    fn each_seed(
        &self,
        run: impl Fn(Scenario) -> Result<Summary, Violation>,
    ) -> Result<Summary, Violation> {
        let mut total = Summary::default();
        for seed in self.seeds.clone() {
            total.add(run(self.scenario(seed)?)?);
        }
        Ok(total)
    }

    pub(crate) fn scenario(&self, seed: u64) -> Result<Scenario, Violation> {
        if self.modes.is_empty() {
            return Err(Violation::new("the suite has no mode to pick from"));
        }
        let graph = Arc::new(self.subject(seed, None)?.graph);
        let plan = Plan::new(graph, self.config(&toml::Table::new())?)?;
        Ok(Scenario::generate(seed, &plan, &self.modes))
    }

    pub(crate) fn subject(&self, seed: u64, folder: Option<&Path>) -> Result<Subject, Violation> {
        let (mut graph, weather, mut sinks) =
            (internal::graph((self.build)()), Weather::new(seed), Vec::new());
        for (name, swap) in &self.swaps {
            sinks
                .extend(swap(&mut graph, &weather, folder)?.map(|collect| (name.clone(), collect)));
        }
        let is_swapped = |name: &String| self.swaps.iter().any(|(swapped, _)| swapped == name);
        match graph.connectors().iter().find(|name| !is_swapped(name)) {
            Some(name) => {
                Err(Violation::new(format!("swap `{name}` too, with `source` or `sink`")))
            }
            None => Ok(Subject { graph, weather, sinks }),
        }
    }

    pub(crate) fn config(&self, settings: &toml::Table) -> standfast::Result<Config> {
        let config = Config::from_toml(&settings.to_string())?;
        Ok((self.configure)(config.max_restarts(200)))
    }

    /// The output that other runs must equal, unless there is a check.
    fn clean_run(&self) -> Result<Option<Outputs>, Violation> {
        if self.check.is_some() {
            return Ok(None);
        }
        let outputs = sim::run(self, &Scenario::default())?.outputs;
        outputs.map(Some).map_err(|it| Violation::new(format!("even without faults, {it}")))
    }

    /// Runs the job with an active standby for each operator, and no fault that could be blamed.
    /// Then again with standbys that start from a checkpoint, whose state has been through its
    /// encoding.
    fn probe_determinism(&self) -> Result<(), Violation> {
        let mut scenario = Scenario::default();
        let failure =
            |scenario: &Scenario| Ok::<_, Violation>(sim::run(self, scenario)?.outputs.err());
        scenario.settings = toml::toml! {
            replication = { mode = "active", catch_up = "checkpoint" }
            checkpoint = { interval = "5ms" }
        };
        if let Some(message) = failure(&scenario)? {
            let tolerated =
                !self.modes.iter().any(|it| matches!(it, Mode::Active | Mode::UpstreamBackup));
            return if tolerated { Ok(()) } else { Err(Violation::new(message)) };
        }
        let restart = "[[fault]]\ndo = 'kill-standby'\nafter = '12ms'\n";
        let plan =
            Plan::new(Arc::new(self.subject(0, None)?.graph), self.config(&scenario.settings)?)?;
        for task in plan.names() {
            scenario.faults = restart.repeat(5).parse::<Scenario>()?.faults;
            scenario
                .faults
                .iter_mut()
                .for_each(|fault| fault.task = Some(task.operator().to_owned()));
            if let Some(message) = failure(&scenario)? {
                let lossy = "has state that does not survive encoding: a replica that loaded it";
                return Err(Violation::new(message.replace(sim::NOT_DETERMINISTIC, lossy)));
            }
        }
        Ok(())
    }

    /// Runs a scenario. If it fails, drops every fault that it fails without.
    pub(crate) fn simulate(
        &self,
        scenario: &Scenario,
        clean: Option<&Outputs>,
    ) -> Result<Summary, Violation> {
        let attempt = |scenario: &Scenario| self.judge(scenario, sim::run(self, scenario)?, clean);
        let mut violation = match attempt(scenario) {
            Ok(summary) => return Ok(summary),
            Err(violation) => violation,
        };
        let (mut least, mut index) = (scenario.clone(), 0);
        while index < least.faults.len() {
            let mut fewer = least.clone();
            fewer.faults.remove(index);
            match attempt(&fewer) {
                Err(simpler) => (violation, least, index) = (simpler, fewer, 0),
                Ok(_) => index += 1,
            }
        }
        Err(violation)
    }

    pub(crate) fn judge(
        &self,
        scenario: &Scenario,
        run: Run,
        clean: Option<&Outputs>,
    ) -> Result<Summary, Violation> {
        let checked = run.outputs.and_then(|outputs| match (&self.check, clean) {
            _ if outputs.report.is_none() && !self.checks_partial_output => Ok(()),
            (Some(check), _) => {
                std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| check(&outputs)))
                    .unwrap_or_else(|_| Err("the check panicked".to_owned()))
            }
            (None, clean) => clean.map_or(Ok(()), |clean| self.compare(&outputs, clean)),
        });
        let Err(message) = checked else { return Ok(run.summary) };
        let seed = scenario.seed;
        Err(Violation(Box::new(Details {
            message: format!("seed {seed}: {message}"),
            scenario: Some(scenario.clone()),
            timeline: run.timeline,
            repeat: format!(
                "`.seeds({seed}..{})`, or `run_scenario` with that file",
                seed.wrapping_add(1)
            ),
        })))
    }

    fn compare(&self, outputs: &Outputs, clean: &Outputs) -> Result<(), String> {
        for (name, describe) in &self.describers {
            let mut counts = BTreeMap::<u64, (String, [u64; 2])>::new();
            for (side, outputs) in [outputs, clean].into_iter().enumerate() {
                for (digest, text) in describe(outputs, name) {
                    counts.entry(digest).or_insert((text, [0, 0])).1[side] += 1;
                }
            }
            if let Some((text, [found, expected])) = counts.values().find(|(_, [a, b])| a != b) {
                return Err(format!(
                    "the sink `{name}` committed {text} {found} times, but {expected} times in a run \
                     without faults (if results depend on merge order or the clock, give a `check`)"
                ));
            }
        }
        Ok(())
    }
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
