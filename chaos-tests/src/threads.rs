//! The same scenarios on real actix threads, as far as their faults can be injected from outside.

use std::sync::Arc;

use parking_lot::Mutex;
use standfast::internal::{self, Memory, Store};
use standfast::{Handle, Report, Running};

use crate::client_io::Order;
use crate::real_time::{relay, run_with_clients};

use crate::scenario::{Fault, Kind};
use crate::sim::is_rightful_refusal;
use crate::suite::{Run, Subject};
use crate::{Chaos, Scenario, Summary, Violation};

struct Trial<'a> {
    suite: &'a Chaos,
    subject: &'a Subject,
    store: Arc<dyn Store>,
    /// The job as it last started.
    job: &'a Mutex<Option<Handle>>,
    settings: &'a toml::Table,
    random: fastrand::Rng,
    summary: Summary,
    timeline: Vec<String>,
}

pub(crate) fn run(suite: &Chaos, scenario: &Scenario) -> Result<Run, Violation> {
    let subject = suite.subject(scenario.seed, None)?;
    let job = Mutex::default();
    let mut trial = Trial {
        job: &job,
        suite,
        subject: &subject,
        store: Arc::new(Memory::default()),
        settings: &scenario.settings,
        random: fastrand::Rng::with_seed(scenario.seed),
        summary: Summary { seeds: 1, ..Summary::default() },
        timeline: Vec::new(),
    };
    let send = |Order { operator, request, timeout, call }| {
        if let Some(job) = job.lock().clone() {
            tokio::spawn(async move { call.0.send(relay(&job, operator, request, timeout).await) });
        }
    };
    let outputs =
        match run_with_clients((suite, &subject), send, trial.run(&scenario.faults), Result::is_ok)
        {
            Ok(Ok(report)) => subject.outputs(Some(report)),
            Ok(Err(error)) if is_rightful_refusal(&error) => {
                trial.summary.refused += 1;
                subject.outputs(None)
            }
            Ok(Err(error)) => Err(format!("the job failed: {error}")),
            Err(message) => Err(message),
        };
    Ok(Run { summary: trial.summary, outputs, timeline: trial.timeline })
}

impl<'a> Trial<'a> {
    async fn run(&mut self, faults: &'a [Fault]) -> standfast::Result<Report> {
        let mut running = self.start().await?;
        for fault in faults {
            tokio::time::sleep(fault.after).await;
            self.settings = fault.settings.as_ref().unwrap_or(self.settings);
            if matches!(fault.kind, Kind::LoseEverything | Kind::LoseDisk | Kind::Restart) {
                let handle = running.handle();
                if fault.kind == Kind::Restart {
                    running.stop().await?;
                } else {
                    drop(running);
                }
                self.count(handle.report());
                running = self.start().await?;
            } else if !matches!(self.inject(fault, &running).await, Ok(true)) {
                // The job is over, or this kind needs the simulator.
                continue;
            }
            self.summary.faults += 1;
            self.timeline.push(format!("FAULT {:?}", fault.kind));
        }
        let handle = running.handle();
        let outcome = running.wait().await;
        self.count(handle.report());
        outcome
    }

    async fn start(&self) -> standfast::Result<Running> {
        let (graph, store) = (self.subject.graph.clone(), self.store.clone());
        let running =
            internal::start(graph, self.suite.config(self.settings)?, Some(store)).await?;
        *self.job.lock() = Some(running.handle());
        Ok(running)
    }

    fn count(&mut self, report: Report) {
        self.summary.failovers += report.failovers;
        self.summary.rollbacks += report.rollbacks;
    }

    async fn inject(&mut self, fault: &Fault, job: &Running) -> standfast::Result<bool> {
        // Unless the fault is aimed at a narrow moment, it waits for the last one to heal.
        if fault.during.is_none() {
            job.protected().await?;
        }
        let mut tasks = job.tasks().await?;
        tasks.retain(|task| fault.task.as_ref().is_none_or(|name| name == task.operator()));
        let Some(task) = self.random.choice(tasks) else { return Ok(false) };
        match fault.kind {
            Kind::Kill | Kind::Hang | Kind::Suspect => job.faults().kill_primary(task).await?,
            Kind::KillStandby => job.faults().kill_standby(task).await?,
            Kind::Panic => job.faults().panic_primary(task).await?,
            Kind::Switchover => job.switch_over(task).await?,
            Kind::Reconfigure => _ = job.reconfigure(self.suite.config(self.settings)?).await?,
            Kind::StallSinks | Kind::FailConnectors => {
                let set = |level: u32| {
                    let mut now = self.subject.conditions.now();
                    *if fault.kind == Kind::StallSinks {
                        &mut now.stalled_sink
                    } else {
                        &mut now.failing_connectors
                    } = level;
                };
                set(1);
                tokio::time::sleep(fault.lasts).await;
                set(0);
            }
            _ => return Ok(false),
        }
        Ok(true)
    }
}
