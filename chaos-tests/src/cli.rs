//! The command line of `standfast-chaos`. **Not offered** as a library.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use clap::Parser;
use standfast::Mode;
#[cfg(feature = "planted-bugs")]
use standfast_replication::Bug;
use standfast_replication::Probe;

use crate::{Chaos, Scenario, Summary, Violation, processes, threads, workload};

/// From this many seeds on, a run of all modes is a soak, and must reach every rare path.
const SOAK_SEEDS: u64 = 2000;
/// How many seeds a thread may run while another is still on a long one.
const MOST_AHEAD: usize = 64;

/// Runs made-up jobs under made-up faults, and checks that their output is exactly once.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    /// How many seeds to run
    #[arg(long, value_name = "N", default_value_t = 1000)]
    seeds: u64,
    /// The seed to begin with
    #[arg(long, value_name = "S", default_value_t = 0)]
    first_seed: u64,
    /// Replay this one seed, and print its timeline
    #[arg(long, value_name = "S", conflicts_with_all = ["seeds", "first_seed"])]
    seed: Option<u64>,
    /// Use only this replication mode
    #[arg(long, value_name = "M")]
    mode: Option<Mode>,
    /// Give every seed a job with clients, instead of one in four
    #[arg(long, conflicts_with_all = ["threads", "processes", "scenario"])]
    clients: bool,
    /// Give every seed a job of actors, instead of one in eight
    #[arg(long, conflicts_with_all = ["clients", "scenario"])]
    actors: bool,
    /// Give every seed a job with transactions, instead of one in eight
    #[arg(long, conflicts_with_all = ["clients", "actors", "scenario"])]
    transactions: bool,
    /// Give every seed a budget of a few rows of state, instead of one in three
    #[arg(long, conflicts_with = "scenario")]
    spill: bool,
    /// Keep journals on each process's own disk in every seed, and harm those disks
    #[arg(long)]
    disks: bool,
    /// Have every seed change its modes, parallelism or version several times, instead of one in four
    #[arg(long, conflicts_with = "scenario")]
    changes: bool,
    /// Run these scenario files instead of seeds
    #[arg(long, value_name = "FILE", num_args = 1.., conflicts_with_all = ["seeds", "first_seed", "seed", "mode", "threads", "processes"])]
    scenario: Vec<PathBuf>,
    /// Run on real actix threads instead of in the simulator
    #[arg(long, conflicts_with = "processes")]
    threads: bool,
    /// Run in real processes, and kill them
    #[arg(long)]
    processes: bool,
    /// End with one line of JSON
    #[arg(long)]
    json: bool,
    #[arg(skip)]
    has_failed: Arc<AtomicBool>,
    /// List the bugs that can be planted
    #[cfg(feature = "planted-bugs")]
    #[arg(long)]
    list_bugs: bool,
    /// Switch this bug on
    #[cfg(feature = "planted-bugs")]
    #[arg(long, value_name = "NAME", conflicts_with_all = ["threads", "processes"],
          value_parser = Bug::ALL.map(|(_, name)| name))]
    plant: Option<String>,
    #[arg(long, hide = true, requires_all = ["seed", "life"])]
    child: Option<PathBuf>,
    #[arg(long, hide = true)]
    life: Option<usize>,
}

impl Arguments {
    fn suite(&self, seed: u64) -> Result<(Chaos, Scenario), Violation> {
        let is_simulated = !self.threads && !self.processes;
        let may_answer = is_simulated && self.mode != Some(Mode::None);
        let (clients, actors, transactions) = match (self.clients, self.actors, self.transactions) {
            (false, false, false) if may_answer => (seed % 4 == 3, seed % 8 == 5, seed % 8 == 1),
            asked => asked,
        };
        let workload = Scenario { seed, clients, actors, transactions, ..Scenario::default() };
        let mut suite = workload::suite(&workload)
            .modes(self.mode.map_or(Mode::ALL.to_vec(), |mode| vec![mode]));
        (suite.leanings.spills, suite.leanings.changes) = (self.spill, self.changes);
        suite.leanings.disks = self.disks;
        suite.is_moot = self.has_failed.clone();
        suite
            .scenario(seed)
            .map(|scenario| (suite, Scenario { clients, actors, transactions, ..scenario }))
    }

    /// The arguments that run `seed` again.
    fn again(&self, seed: u64) -> Vec<String> {
        let mut again = vec![format!("--seed={seed}")];
        again.extend(self.mode.map(|mode| format!("--mode={mode}")));
        #[cfg(feature = "planted-bugs")]
        again.extend(self.plant.iter().map(|bug| format!("--plant={bug}")));
        again.extend(self.clients.then(|| "--clients".to_owned()));
        again.extend(self.actors.then(|| "--actors".to_owned()));
        again.extend(self.transactions.then(|| "--transactions".to_owned()));
        again.extend(self.spill.then(|| "--spill".to_owned()));
        again.extend(self.disks.then(|| "--disks".to_owned()));
        again.extend(self.changes.then(|| "--changes".to_owned()));
        again.extend(self.threads.then(|| "--threads".to_owned()));
        again.extend(self.processes.then(|| "--processes".to_owned()));
        again
    }

    fn run_seed(&self, seed: u64) -> Result<Summary, Violation> {
        let (suite, scenario) = self.suite(seed)?;
        let child = |folder: &Path, life: usize| {
            let mut command = Command::new(std::env::current_exe().unwrap_or_default());
            command.args(self.again(seed)).arg("--child").arg(folder).arg(format!("--life={life}"));
            command
        };
        let outcome = match (self.threads, self.processes) {
            (true, _) => suite.judge(&scenario, threads::run(&suite, &scenario)?, None),
            (_, true) => suite.judge(&scenario, processes::run(&suite, &scenario, child)?, None),
            _ => suite.simulate(&scenario, None),
        };
        if outcome.is_ok() && self.seed.is_some() && !self.threads && !self.processes {
            for line in &crate::sim::run(&suite, &scenario)?.timeline {
                println!("{line}");
            }
        }
        outcome.map_err(|mut violation| {
            violation.0.repeat = format!("standfast-chaos {}", self.again(seed).join(" "));
            violation
        })
    }

    fn run(&self, total: &mut Summary) -> Result<(), Violation> {
        if !self.scenario.is_empty() {
            #[cfg(feature = "planted-bugs")]
            self.plant_bug();
            return self
                .scenario
                .iter()
                .try_for_each(|file| run_file(file).map(|it| total.add(it)));
        }
        let (first, count) = self.seed.map_or((self.first_seed, self.seeds), |seed| (seed, 1));
        let is_simulated = !self.threads && !self.processes;
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let run = |offset| {
            #[cfg(feature = "planted-bugs")]
            self.plant_bug();
            let outcome = self.run_seed(first.wrapping_add(offset));
            (outcome, Vec::from_iter(Probe::ALL.iter().filter(|probe| probe.take() > 0)))
        };
        let (start, mut shown) = (Instant::now(), Instant::now());
        let mut missed = Probe::ALL.to_vec();
        in_order(count, if is_simulated { cores } else { 1 }, run, |(outcome, reached)| {
            total.add(outcome.inspect_err(|_| self.has_failed.store(true, Relaxed))?);
            missed.retain(|probe| !reached.contains(&probe));
            if shown.elapsed() >= Duration::from_secs(2) {
                shown = Instant::now();
                let rate = total.seeds as f64 / start.elapsed().as_secs_f64();
                eprintln!(
                    "{} of {count} seeds, {rate:.0} a second, {} failovers",
                    total.seeds, total.failovers
                );
            }
            Ok(())
        })?;
        let is_soak = count >= SOAK_SEEDS
            && self.mode.is_none()
            && !self.clients
            && !self.actors
            && !self.transactions
            && is_simulated;
        if is_soak && !missed.is_empty() {
            return Err(Violation::new(format!("no seed reached these rare paths: {missed:?}")));
        }
        Ok(())
    }

    /// Switches the bug that was asked for on, for this thread.
    #[cfg(feature = "planted-bugs")]
    fn plant_bug(&self) {
        let planted = Bug::ALL.iter().find(|(_, name)| self.plant.as_deref() == Some(name));
        Bug::plant(planted.map(|(bug, _)| *bug));
    }
}

/// Runs `0..count` on several threads, and takes the results in order until one is refused. So
/// neither the hash nor the first seed to fail depends on the machine.
fn in_order<T: Send>(
    count: u64,
    threads: usize,
    run: impl Fn(u64) -> T + Sync,
    take: impl FnMut(T) -> Result<(), Violation>,
) -> Result<(), Violation> {
    std::thread::scope(|scope| {
        let start = |first| {
            let ((sender, results), run) = (std::sync::mpsc::sync_channel(MOST_AHEAD), &run);
            let mut numbers = (first..count).step_by(threads);
            scope.spawn(move || numbers.all(|number| sender.send(run(number)).is_ok()));
            results
        };
        let lanes: Vec<_> = (0..threads as u64).map(start).collect();
        lanes.iter().cycle().map_while(|lane| lane.recv().ok()).try_for_each(take)
    })
}

fn run_file(file: &Path) -> Result<Summary, Violation> {
    let mut text = String::new();
    let read = std::fs::File::open(file).and_then(|it| it.take(2 << 20).read_to_string(&mut text));
    let scenario = read.map_err(Violation::new).and_then(|_| text.parse::<Scenario>());
    let outcome = scenario.and_then(|scenario| workload::suite(&scenario).run_scenario(&scenario));
    outcome.map_err(|mut violation| {
        violation.0.message = format!("{}: {}", file.display(), violation.0.message);
        violation.0.repeat = format!("standfast-chaos --scenario {}", file.display());
        violation
    })
}

/// Runs the command.
pub fn main() -> ExitCode {
    let arguments = Arguments::parse();
    #[cfg(feature = "planted-bugs")]
    if arguments.list_bugs {
        for (_, name) in &Bug::ALL {
            println!("{name}");
        }
        return ExitCode::SUCCESS;
    }
    if let (Some(folder), Some(seed), Some(life)) =
        (&arguments.child, arguments.seed, arguments.life)
    {
        let outcome = arguments
            .suite(seed)
            .and_then(|(suite, it)| processes::child(&suite, &it, folder, life));
        return outcome
            .inspect_err(|error| eprintln!("{error}"))
            .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS);
    }

    let mut total = Summary::default();
    let outcome = arguments.run(&mut total);
    if let Err(violation) = &outcome {
        println!("FAILED: {violation}");
        total.seeds += u64::from(violation.scenario().is_some());
    }
    let Summary { seeds, faults, failovers, rollbacks, changes, answers, refused, trace_hash } =
        total;
    let (failed, trace_hash) = (u8::from(outcome.is_err()), format!("{trace_hash:016x}"));
    if arguments.json {
        let counts = serde_json::json!({
            "seeds": seeds, "failed": failed, "faults": faults, "failovers": failovers,
            "rollbacks": rollbacks, "changes": changes, "answers": answers, "refused": refused, "trace_hash": trace_hash,
        });
        println!("{counts}");
    } else if outcome.is_ok() {
        println!(
            "{seeds} passed, through {faults} faults, {failovers} failovers and {rollbacks} rollbacks (trace {trace_hash})"
        );
    }
    ExitCode::from(failed)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn results_come_in_order_up_to_the_first_failure_on_any_number_of_threads() {
        for (count, threads) in [(0, 2), (2, 5), (100, 1), (100, 3), (u64::MAX, 4)] {
            let mut taken = Vec::new();
            let outcome = in_order(
                count,
                threads,
                |number| number,
                |number| {
                    taken.push(number);
                    if number < 500 { Ok(()) } else { Err(Violation::new("it failed")) }
                },
            );
            assert!(taken.into_iter().eq(0..count.min(501)));
            assert_eq!(outcome.is_ok(), count <= 500);
        }
    }
}
