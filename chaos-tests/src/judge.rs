//! Starting a suite's runs, and judging their output.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use standfast::Mode;
use standfast::internal::Plan;

use crate::suite::Run;
use crate::verdict::Details;
use crate::{Chaos, Outputs, Scenario, Summary, Violation, processes, sim, threads};

impl Chaos {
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

    /// Runs every seed in a process of its own, with a store on disk. That is killed for each fault, and
    /// started again. Clients and checks run in the calling process, but handlers and effects do not.
    ///
    /// The process is the test's own program, which runs the calling test again as far as this call. So
    /// call it from the test's own thread, as the test's only suite. Sinks write JSON Lines.
    pub fn run_in_processes(&self) -> Result<Summary, Violation> {
        const ROLE: &str = "CHAOS_CHILD";
        if let Ok(role) = std::env::var(ROLE) {
            let (seed, life, folder): (u64, usize, PathBuf) =
                serde_json::from_str(&role).map_err(Violation::new)?;
            let outcome = processes::child(self, &self.scenario(seed)?, &folder, life);
            std::process::exit(outcome.inspect_err(|error| eprintln!("{error}")).is_err().into());
        }
        let (program, thread) =
            (std::env::current_exe().map_err(Violation::new)?, std::thread::current());
        let test = thread.name().filter(|&name| name != "main");
        let clean = self.clean_run()?;
        self.each_seed(|scenario| {
            let child = |folder: &Path, life: usize| {
                let mut command = Command::new(&program);
                match test {
                    Some(test) => {
                        command.args([test, "--exact", "--nocapture", "--include-ignored"])
                    }
                    None => command.args(std::env::args_os().skip(1)),
                };
                command.env(ROLE, serde_json::json!([scenario.seed, life, folder]).to_string());
                command
            };
            self.judge(&scenario, processes::run(self, &scenario, child)?, clean.as_ref())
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

    /// The output that other runs must equal, unless there is a check.
    fn clean_run(&self) -> Result<Option<Outputs>, Violation> {
        if self.check.is_some() || !self.casts.is_empty() || self.has_client {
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
            for fault in &mut scenario.faults {
                fault.task = Some(task.operator().to_owned());
            }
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
