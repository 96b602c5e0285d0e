//! The main loop of a job in one process, where each worker thread is a host.

use std::sync::Arc;

use standfast_replication::HostId;

use super::Command;
use super::clocks::Clocks;
use super::main_thread::MainThread;
use crate::base::error::{Error, Result};
use crate::base::event::Event;
use crate::engine::coordinator::{Coordinator, CoordinatorEffect, CoordinatorInput};
use crate::engine::store::Store;

pub(super) async fn run(main: &mut MainThread, store: Arc<dyn Store>) -> Result<()> {
    let mut coordinator = Coordinator::new(main.plan.clone(), store, fastrand::u64(..), None);
    let (clock, mut clocks) = (main.shared.clock, Clocks::default());
    loop {
        let now = clock.now();
        if clocks.is_due(now) {
            clocks.correct(&main.plan.graph.wall, (HostId::default(), Clocks::system()), now);
        }
        for stuck in main.workers.watch(now) {
            spawn_missing(main, 0, &mut coordinator)?;
            main.bus.announce(Event::ThreadAbandoned { task: stuck.task }, now);
            coordinator.handle(CoordinatorInput::HostDown(stuck.thread, stuck.culprit), now);
        }
        let effects = coordinator.poll(now);
        let acted = !effects.is_empty();
        for effect in effects {
            if let Some(outcome) = perform(effect, main, &mut coordinator)? {
                return outcome;
            }
        }
        let queue = &mut main.queue;
        let mut command = queue.try_recv().ok();
        if command.is_none() && !acted {
            let tick = main.workers.deadline();
            let until = clock.instant(coordinator.deadline().map_or(tick, |it| it.min(tick)));
            command = tokio::time::timeout_at(until, queue.recv()).await.ok().flatten();
        }
        let more = std::iter::from_fn(|| queue.try_recv().ok());
        for command in command.into_iter().chain(more).take(256) {
            match command {
                Command::Coordinator(input) => coordinator.handle(input, clock.now()),
                Command::Stop(_) => coordinator.handle(CoordinatorInput::Stop, clock.now()),
                Command::Abandon => return Err(Error::stopped()),
            }
        }
        tokio::task::consume_budget().await;
    }
}

/// Returns the job's outcome, if it has one.
fn perform(
    effect: CoordinatorEffect,
    main: &mut MainThread,
    coordinator: &mut Coordinator,
) -> Result<Option<Result<()>>> {
    let shared = &main.shared;
    match effect {
        CoordinatorEffect::Kill(replica) => shared.kill(replica),
        CoordinatorEffect::Publish(record, deployment) => {
            main.workers.apply(&record, &deployment, None)
        }
        CoordinatorEffect::Deliver(to, input) => shared.deliver(to, input),
        CoordinatorEffect::Call(call) => {
            let (call, shared) = (shared.start(call), shared.clone());
            tokio::spawn(
                async move { shared.tell_coordinator(CoordinatorInput::Reply(call.await)) },
            );
        }
        CoordinatorEffect::NeedHosts(hosts) => spawn_missing(main, hosts, coordinator)?,
        CoordinatorEffect::Event(event) => main.bus.announce(event, shared.clock.now()),
        CoordinatorEffect::Started => main.start(),
        CoordinatorEffect::Released(_)
        | CoordinatorEffect::Warm(..)
        | CoordinatorEffect::Cool
        | CoordinatorEffect::Refuse(..) => {}
        CoordinatorEffect::Done(outcome) => return Ok(Some(outcome)),
        CoordinatorEffect::Deposed => return Ok(Some(Err(Error::stopped()))),
    }
    Ok(None)
}

fn spawn_missing(
    main: &mut MainThread,
    at_least: usize,
    coordinator: &mut Coordinator,
) -> Result<()> {
    for thread in main.workers.spawn_missing(at_least)? {
        coordinator
            .handle(CoordinatorInput::HostUp(thread, main.plan.version()), main.shared.clock.now());
    }
    Ok(())
}
