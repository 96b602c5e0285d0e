//! The built-in workloads: a seed picks a graph whose results depend on every order of arrival.
//!
//! Each record gathers a trail of the steps that it made in the state of the operators that it
//! passed. So the output alone says whether all of it came from one unbroken history.

mod actors;
mod model;
mod purses;
mod service;
mod tours;
mod transfers;

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use serde::{Deserialize, Serialize};
use standfast::{
    AsyncOptions, Context, DeadLetter, Declare, IterSource, Job, MapState, Operator, Poison,
    Stream, Timer, Timestamp, Watermarks, Window,
};

use crate::Chaos;
use crate::recorder::Refusal;

const WINDOW_MS: i64 = 20;
const LAG_MS: i64 = 8;

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Traveller {
    /// The source's number times 1,000, plus the record's.
    id: u32,
    /// Tells apart the records that one has become.
    path: u64,
    time: i64,
    poisonous: bool,
    trail: Vec<Hop>,
}

/// One step in the history of one key of one operator.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
struct Hop {
    stage: usize,
    key: u32,
    step: u32,
    id: u32,
    /// Differs each time a step is taken anew.
    dice: u64,
    /// Of every step so far.
    hash: u64,
    /// How many items the key's map has. Steps add and delete them.
    items: usize,
}

fn mix(a: u64, b: u64) -> u64 {
    (a.rotate_left(27) ^ b).wrapping_mul(0x9e37_79b9_7f4a_7c15).wrapping_add(1)
}

fn refusal(record: &Traveller) -> Option<Refusal> {
    [Refusal::AtWrite, Refusal::AtCommit, Refusal::AtCommit].get(record.id as usize % 13).copied()
}

/// What one stage of a graph does to the stream.
#[derive(Clone, Copy, Debug)]
enum Stage {
    Count {
        keys: u32,
    },
    /// Two counting operators side by side, whose outputs merge again.
    Diamond {
        keys: u32,
    },
    /// One record in `one_in` becomes `copies`.
    Expand {
        one_in: u32,
        copies: u64,
    },
    Rebalance,
    Call {
        ordered: bool,
    },
    /// Holds records until a timer on the wall clock fires.
    Delay,
    /// Also sends the stream so far to a sink of its own.
    Tap,
}

#[derive(Debug)]
struct Blueprint {
    sources: Vec<Vec<Traveller>>,
    stages: Vec<Stage>,
    windows: bool,
    poison: bool,
    fuse: bool,
}

/// The suite for the workload that `scenario` names.
pub(crate) fn suite(scenario: &crate::Scenario) -> Chaos {
    let seed = scenario.seed;
    let mut suite = match scenario {
        it if it.transactions => transfers::suite(seed),
        it if it.actors => tours::suite(seed),
        it if it.clients => service::suite(seed),
        _ => pipeline(seed),
    };
    (suite.checks_partial_output, suite.timeout) = (true, Duration::from_secs(8));
    suite.failure_timeout = Duration::from_millis(20);
    suite
}

fn pipeline(seed: u64) -> Chaos {
    let blueprint = Arc::new(Blueprint::new(seed));
    let (for_job, for_check) = (blueprint.clone(), blueprint.clone());
    let fuse = blueprint.fuse;
    let mut suite = Chaos::new(move || for_job.job())
        .configure(move |config| config.poison(Poison::DeadLetter).fuse(fuse))
        .check(move |outputs| model::check(&for_check, outputs))
        .picky_sink("end", blueprint.poison.then_some(refusal as _));
    for (number, records) in blueprint.sources.iter().enumerate() {
        suite = suite.source(&format!("source{number}"), records.clone());
    }
    for (number, stage) in blueprint.stages.iter().enumerate() {
        suite = match stage {
            Stage::Tap => suite.sink::<Traveller>(&format!("tap{number}")),
            Stage::Call { .. } => {
                suite.stub(&format!("call{number}"), |record: Traveller| Ok(record))
            }
            _ => suite,
        };
    }
    if blueprint.windows {
        suite = suite.sink::<(u32, i64, u32)>("windows");
    }
    if blueprint.poison { suite.sink::<DeadLetter>("letters") } else { suite }
}

impl Blueprint {
    fn new(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed ^ 0xb10e);
        let poison = random.u8(..8) == 0;
        let (sources, records) = (random.u32(1..=2), random.u32(10..60));
        let mut record = |source: u32, line: u32| Traveller {
            id: source * 1000 + line,
            path: 0,
            time: i64::from(line) * 3 + random.i64(-20..5),
            poisonous: poison && random.u8(..20) == 0,
            trail: Vec::new(),
        };
        let sources =
            (0..sources).map(|source| (0..records).map(|n| record(source, n)).collect()).collect();
        let mut stages = vec![Stage::Count { keys: random.u32(1..12) }];
        let mut expanded = false;
        for _ in 0..random.usize(..3) {
            let keys = random.u32(1..8);
            stages.push(match random.u8(..10) {
                0 | 1 => Stage::Diamond { keys },
                2 | 3 if !std::mem::replace(&mut expanded, true) => {
                    let (one_in, copies) = [(2, 2), (30, 50)][random.usize(..2)];
                    Stage::Expand { one_in, copies }
                }
                4 => Stage::Rebalance,
                5 => Stage::Call { ordered: random.bool() },
                6 => Stage::Delay,
                7 => Stage::Tap,
                _ => Stage::Count { keys },
            });
        }
        Self { sources, stages, windows: random.u8(..4) == 0, poison, fuse: random.u8(..10) > 0 }
    }

    fn job(&self) -> Job {
        let job = Job::new("chaos");
        let source =
            |number| job.source(&format!("source{number}"), IterSource::<Traveller>::new([]));
        let first = source(0);
        if self.windows {
            windows(first.clone());
        }
        if self.poison {
            job.dead_letters().for_each("letters", drop);
        }
        let merged = (1..self.sources.len()).map(source).fold(first, Stream::merge);
        let stages = self.stages.iter().enumerate();
        stages
            .fold(merged, |stream, (number, &stage)| apply(stream, number, stage))
            .for_each("end", drop);
        job
    }
}

fn windows(stream: Stream<Traveller>) {
    let ms = |ms: i64| Duration::from_millis(ms.unsigned_abs());
    stream
        .event_time(Watermarks::lagging(ms(LAG_MS)), |record| Timestamp::from_millis(record.time))
        .key_by(|record| record.id % 3)
        .window(Window::tumbling(ms(WINDOW_MS)))
        .aggregate("window", |sum: &mut u32, record| *sum += record.id + 1)
        .map(|window| (window.key, window.start.as_millis(), window.value))
        .for_each("windows", drop);
}

fn apply(stream: Stream<Traveller>, number: usize, stage: Stage) -> Stream<Traveller> {
    let count = |stream: Stream<Traveller>, stage: usize, keys: u32| {
        stream
            .key_by(move |record| record.id % keys)
            .process(&format!("count{stage}"), Count { stage })
    };
    match stage {
        Stage::Count { keys } => count(stream, number, keys),
        Stage::Diamond { keys } => {
            let right = count(stream.clone(), 100 + number, keys + 1);
            let right = right.map(move |record| Traveller {
                path: model::right_of(record.path, number),
                ..record
            });
            count(stream, number, keys).merge(right)
        }
        Stage::Expand { one_in, copies } => stream.flat_map(move |record| {
            let paths = model::expansion(record.id, record.path, one_in, copies);
            paths.map(move |path| Traveller { path, ..record.clone() })
        }),
        Stage::Rebalance => stream.rebalance(&format!("spread{number}")),
        Stage::Call { ordered } => {
            let options = AsyncOptions::new().capacity(8);
            let options = if ordered { options } else { options.unordered() };
            let keyed = stream.key_by(|record| record.id % 5);
            keyed.map_async(&format!("call{number}"), options, |record, _| async { Ok(record) })
        }
        Stage::Delay => {
            stream.key_by(|record| record.id % 4).process(&format!("delay{number}"), Delay)
        }
        Stage::Tap => {
            stream.clone().for_each(&format!("tap{number}"), drop);
            stream
        }
    }
}

struct Count {
    stage: usize,
}

const ITEMS: MapState<u64, u32> = MapState::new("items");

impl Operator for Count {
    type Key = u32;
    type In = Traveller;
    type Out = Traveller;
    type State = (u32, u64);

    fn declare(&self, state: &mut Declare<u32>) {
        state.map(&ITEMS);
    }

    fn process(&self, mut record: Traveller, cx: &mut Context<'_, Self>) {
        let (dice, id) = (cx.random(), record.id);
        let (step, hash) = *cx.state();
        let (step, hash) = (step + 1, mix(mix(hash, id.into()), dice));
        *cx.state() = (step, hash);
        let mut items = cx.map(&ITEMS);
        if items.remove(&(dice % 4)).is_none() {
            items.insert(dice % 4, id);
        }
        let (items, poisonous) = (items.len(), record.poisonous);
        record.trail.push(Hop { stage: self.stage, key: *cx.key(), step, id, dice, hash, items });
        cx.emit(record);
        if poisonous {
            // Unlike `panic!`, this prints nothing.
            std::panic::resume_unwind(Box::new("a poison record"));
        }
    }
}

struct Delay;

impl Operator for Delay {
    type Key = u32;
    type In = Traveller;
    type Out = Traveller;
    type State = Vec<Traveller>;

    fn process(&self, record: Traveller, cx: &mut Context<'_, Self>) {
        cx.state().push(record);
        cx.set_timer(Timer::processing(cx.now() + Duration::from_millis(3)));
        cx.set_timer(Timer::event(Timestamp::MAX));
    }

    fn on_timer(&self, _: Timer, cx: &mut Context<'_, Self>) {
        let held = cx.state().discard();
        for record in held.into_iter().flatten() {
            cx.emit(record);
        }
    }
}
