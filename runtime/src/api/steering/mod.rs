//! Carrying out the instructions of the `standfast` command, on the job's main thread.

mod instances;
mod status;

use std::pin::pin;
use std::time::{Duration, Instant};

use futures::future::{Either, select};
use futures::{FutureExt, StreamExt};
use tokio::sync::mpsc;

use super::running::{Handle, Running};
use crate::base::error::{Result, fail};
use crate::base::event::Event;
use crate::driver;
use crate::driver::control::{Connection, Instruction, MOST_COMMANDS, Reply};
use crate::engine::coordinator::JobRequest;
use crate::engine::store::Savepoint;

/// Long work says at least this often that it goes on.
const QUIET: Duration = Duration::from_secs(2);

/// Has a job that was just launched serve the calls that it gets.
pub(crate) fn serve((running, mut calls): (Running, mpsc::Receiver<Connection>)) -> Running {
    let handle = running.handle();
    running.router().spawn(async move {
        let calls = futures::stream::poll_fn(|cx| calls.poll_recv(cx));
        let serve = |connection| Call { handle: handle.clone(), connection }.serve().map(drop);
        calls.for_each_concurrent(MOST_COMMANDS, serve).await;
    });
    running
}

struct Call {
    handle: Handle,
    connection: Connection,
}

impl Call {
    async fn serve(mut self) -> Result<()> {
        let config = self.handle.board().plan().config.clone();
        let node =
            config.clustered().and_then(|it| it.node.clone()).or(self.handle.snapshot().node);
        self.connection.send(&Reply::Node(node)).await?;
        let instruction = self.connection.instruction().await?;
        let end = self.handle.router().watch_end();
        let outcome = self.carry_out(&instruction).await;
        let said = self.connection.send(&Reply::Done(outcome)).await;
        drop(end);
        if let (Instruction::Pin(name), Some(store)) = (instruction, config.store) {
            self.connection.closed().await;
            let delete =
                move || crate::block_on(Savepoint::delete(&*driver::open_to_read(&store)?, &name));
            tokio::task::spawn_blocking(delete).await.unwrap_or(Ok(()))?;
        }
        said
    }

    async fn say(&mut self, line: impl ToString) -> Result<()> {
        self.connection.send(&Reply::Line(line.to_string())).await
    }

    /// Sees `work` through, whether or not the command stays, and tells of the job's events meanwhile.
    async fn follow<T>(&mut self, what: &str, work: impl Future<Output = T>) -> T {
        let (mut work, mut events, since) = (pin!(work), self.handle.events(), Instant::now());
        let mut said = since;
        loop {
            let next = pin!(tokio::time::timeout_at((said + QUIET).into(), events.next()));
            let news = match select(&mut work, next).await {
                Either::Left((outcome, _)) => return outcome,
                Either::Right((Ok(None), _)) => return work.await,
                Either::Right((
                    Ok(Some(
                        Event::CheckpointStarted { .. }
                        | Event::CheckpointCompleted(_)
                        | Event::DeadLetter(_),
                    )),
                    _,
                )) => continue,
                Either::Right((Ok(Some(event)), _)) => event.to_string(),
                Either::Right((Err(_), _)) => {
                    let problems = self.handle.snapshot().health.problems;
                    let causes = String::from_iter(problems.iter().map(|it| format!("; {it}")));
                    format!("{what}, for {} s{causes}", since.elapsed().as_secs())
                }
            };
            said = Instant::now();
            let _ = tokio::time::timeout(QUIET, self.connection.send(&Reply::Progress(news))).await;
        }
    }

    async fn carry_out(&mut self, instruction: &Instruction) -> Result<()> {
        let handle = self.handle.clone();
        match instruction {
            Instruction::Status { json: true } => {
                self.say(serde_json::json!(handle.snapshot())).await
            }
            Instruction::Status { json: false } => self.say_all(status::lines(&handle)).await,
            Instruction::Savepoint(name) | Instruction::Pin(name) => {
                let taken = self.follow("taking a checkpoint", handle.savepoint(name)).await?;
                self.say(format!("checkpoint {} is the savepoint `{name}`", taken.id)).await
            }
            Instruction::Set(changes) => {
                let amended = handle.ask(JobRequest::Amend(changes.clone()));
                let pause = self.follow("changing the settings", amended).await?;
                self.say(Event::Reconfigured { pause }).await
            }
            Instruction::Drain => self.drain().await,
            Instruction::Show { operator, key } => {
                self.say(instances::state(&handle, operator, key).await?).await
            }
            Instruction::Handlers => self.say_all(instances::waiting(&handle)).await,
            Instruction::Cancel { actor, key } => {
                instances::cancel(&handle, actor, key).await?;
                self.say("the handler is cancelled").await
            }
            Instruction::DeadLetters => self.list_dead_letters().await,
            Instruction::TakeDeadLetters { actor, ids, retries } => {
                self.take_dead_letters(actor, ids, *retries).await
            }
        }
    }

    async fn say_all(&mut self, lines: Vec<String>) -> Result<()> {
        for line in lines {
            self.say(line).await?;
        }
        Ok(())
    }

    async fn drain(&mut self) -> Result<()> {
        let handle = self.handle.clone();
        let mut end = handle.router().watch_end();
        self.follow("waiting for requests to go elsewhere", handle.withdraw()).await;
        handle.request_stop();
        self.follow("handing over", end.wait_for(|&ended| ended).map(drop)).await;
        handle.router().outcome().cloned().unwrap_or(Ok(()))?;
        self.say("the job has ended in this process").await
    }

    async fn list_dead_letters(&mut self) -> Result<()> {
        let handle = self.handle.clone();
        for actor in Vec::from_iter(handle.board().plan().actors().map(str::to_owned)) {
            let mut next = Some(0);
            while let Some(group) = next {
                let letters;
                (letters, next) = instances::dead_letters(&handle, &actor, group).await?;
                self.say_all(letters.iter().map(instances::show_letter).collect()).await?;
            }
        }
        self.say_all(instances::stream_letters(&handle)).await
    }

    async fn take_dead_letters(&mut self, actor: &str, ids: &[u64], retries: bool) -> Result<()> {
        let (handle, verb) = (self.handle.clone(), if retries { "retried" } else { "discarded" });
        let (mut ids, mut next, mut count) = (ids.to_vec(), ids.is_empty().then_some(0), 0);
        let are_named = next.is_none();
        loop {
            for id in ids.drain(..) {
                let was_there = instances::take_dead_letter(&handle, actor, id, retries).await?;
                if !was_there && are_named {
                    fail!(
                        Request,
                        "`{actor}` has no dead letter {id}; {count} were {verb} before it"
                    );
                }
                count += u64::from(was_there);
            }
            // A letter that fails again stays in its key group, which is not read twice.
            let Some(group) = next else { return self.say(format!("{count} {verb}")).await };
            let letters;
            (letters, next) = instances::dead_letters(&handle, actor, group).await?;
            ids.extend(letters.iter().map(|it| it.id));
            self.connection.send(&Reply::Progress(format!("{count} {verb} so far"))).await?;
        }
    }
}
