//! The main loop of a job in one process, where each worker thread is a host.

use std::sync::Arc;

use super::Command;
use super::main_thread::Home;
use crate::base::error::{Error, Result};
use crate::base::event::Event;
use crate::engine::coordinator::{Coordinator, Effect, Stimulus};
use crate::engine::store::Store;

pub(super) async fn run(home: &mut Home, store: Arc<dyn Store>) -> Result<()> {
    let mut coordinator = Coordinator::new(home.plan.clone(), store, fastrand::u64(..));
    let clock = home.shared.clock;
    loop {
        let now = clock.now();
        for stuck in home.crew.watch(now) {
            hire(home, 0, &mut coordinator)?;
            home.herald.announce(Event::ThreadAbandoned { task: stuck.task }, now);
            coordinator.handle(Stimulus::HostDown(stuck.thread, stuck.culprit), now);
        }
        let effects = coordinator.poll(now);
        let acted = !effects.is_empty();
        for effect in effects {
            if let Some(outcome) = perform(effect, home, &mut coordinator)? {
                return outcome;
            }
        }
        let queue = &mut home.queue;
        let mut command = queue.try_recv().ok();
        if command.is_none() && !acted {
            let tick = home.crew.deadline();
            let until = clock.instant(coordinator.deadline().map_or(tick, |it| it.min(tick)));
            command = tokio::time::timeout_at(until, queue.recv()).await.ok().flatten();
        }
        let more = std::iter::from_fn(|| queue.try_recv().ok());
        for command in command.into_iter().chain(more).take(256) {
            match command {
                Command::Stimulus(stimulus) => coordinator.handle(stimulus, clock.now()),
                Command::Stop(_) => coordinator.handle(Stimulus::Stop, clock.now()),
                Command::Abandon => return Err(Error::stopped()),
            }
        }
        tokio::task::consume_budget().await;
    }
}

/// Returns the job's outcome, if it has one.
fn perform(
    effect: Effect,
    home: &mut Home,
    coordinator: &mut Coordinator,
) -> Result<Option<Result<()>>> {
    let shared = &home.shared;
    match effect {
        Effect::Kill(replica) => shared.kill(replica),
        Effect::Publish(record, stage) => drop(home.crew.apply(&record, &stage, None)),
        Effect::Deliver(to, input) => shared.deliver(to, input),
        Effect::Call(call) => {
            let (call, shared) = (shared.start(call), shared.clone());
            tokio::spawn(async move { shared.stimulate(Stimulus::Stored(call.await)) });
        }
        Effect::NeedHosts(hosts) => hire(home, hosts, coordinator)?,
        Effect::Event(event) => home.herald.announce(event, shared.clock.now()),
        Effect::Started => home.start(),
        Effect::Released(_) => {}
        Effect::Done(outcome) => return Ok(Some(outcome)),
        Effect::Deposed => return Ok(Some(Err(Error::stopped()))),
    }
    Ok(None)
}

fn hire(home: &mut Home, at_least: usize, coordinator: &mut Coordinator) -> Result<()> {
    for thread in home.crew.hire(at_least)? {
        coordinator.handle(Stimulus::HostUp(thread), home.shared.clock.now());
    }
    Ok(())
}
