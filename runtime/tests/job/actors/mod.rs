//! Actors on real threads. What needs no threads is tested with the harness, in `standfast-chaos`.

mod failures;
mod load;
mod programs;
#[cfg(feature = "cli")]
mod steering;
mod transactions;

use futures::future::try_join_all;
use serde::{Deserialize, Serialize};
use standfast::{Actor, Actors, Cx, Failure, Handles, Job, Result, When};

use crate::support::*;

/// The world outside, which has an outage while `down` is set.
#[derive(Clone, Default)]
struct Outside {
    down: Flag,
    keys: std::sync::Arc<parking_lot::Mutex<Vec<String>>>,
    /// How often a handler has begun, on any replica.
    begun: Counter,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Node {
    notes: Vec<u32>,
}

impl Actor for Node {
    type Key = u32;
}

#[derive(Clone, Serialize, Deserialize)]
enum Do {
    Note(u32),
    /// Tells these instances the note, waits for the outside, and calls each with the next note.
    Errand(Vec<u32>, u32),
    /// Has itself told the note after so many milliseconds.
    Later(u32, u64),
    Tell(u32, u32),
    /// Tells itself this twice.
    Multiply,
}

impl Handles<Do> for Node {
    /// How many notes it has, or those that it called had.
    type Answer = Result<usize>;

    async fn handle(&mut self, message: Do, cx: &Cx<Self>) -> Result<usize> {
        let outside = cx.shared::<Outside>();
        outside.begun.add(1);
        match message {
            Do::Note(note) => self.notes.push(note),
            Do::Errand(others, note) => {
                for &other in &others {
                    cx.tell(&Self::at(other), Do::Note(note));
                }
                let attempt = async move |call: standfast::AsyncCall| {
                    outside.keys.lock().push(call.idempotency_key());
                    if outside.down.is_set() {
                        Err(Failure::transient("it is down"))
                    } else {
                        Ok(())
                    }
                };
                cx.effect("outside", move |call| async move { attempt(call).await }).await?;
                let calls =
                    others.iter().map(|&other| cx.call(&Self::at(other), Do::Note(note + 1)));
                return try_join_all(calls).await?.into_iter().sum();
            }
            Do::Later(note, span) => cx.set_timer("later", When::After(ms(span)), Do::Note(note)),
            Do::Tell(other, note) => cx.tell(&Self::at(other), Do::Note(note)),
            Do::Multiply => {
                cx.tell(&cx.addr(), Do::Multiply);
                cx.tell(&cx.addr(), Do::Multiply);
            }
        }
        Ok(self.notes.len())
    }
}

fn nodes(outside: &Outside) -> (Job, Actors<Node>) {
    let job = Job::new("test");
    job.share(outside.clone());
    let nodes = job.actor("nodes").handles::<Do>().add();
    (job, nodes)
}

async fn notes(nodes: &Actors<Node>, key: u32) -> Vec<u32> {
    within(nodes.get(key)).await.unwrap().unwrap_or_default().notes
}
