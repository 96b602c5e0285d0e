//! The built-in workloads with clients, who ask, push, and read the job's output by offset.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use fastrand::Rng;
use futures::FutureExt;
use futures::future::join_all;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use standfast::internal::{Fetched, NewRequest, Operation, Read};
use standfast::{Cluster, Context, ErrorKind, Handler, IterSource, Job, Operator};

use super::mix;
use crate::client_io::{Cast, ClientIo};
use crate::{Chaos, Clients};

const PUSHERS: u32 = 2;
const NOTES: u32 = 30;

/// How many requests a key has had, and a hash of them in their order.
type Chain = (u32, u64);
/// A pusher, and its number for the note.
type Note = (u32, u32);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
enum Line {
    Answered {
        key: u32,
        id: u32,
        chain: Chain,
    },
    /// The dice differ each time that it is worked out anew.
    Noted {
        note: Note,
        dice: u64,
    },
}

fn advance(id: u32, chain: &mut Chain) -> Chain {
    *chain = (chain.0 + 1, mix(chain.1, id.into()));
    *chain
}

fn fail_on_some(id: u32) {
    if id % 11 == 10 {
        // Unlike `panic!`, this prints nothing.
        std::panic::resume_unwind(Box::new("a poison request"));
    }
}

struct Ledger;

impl Operator for Ledger {
    type Key = u32;
    type In = Note;
    type Out = Line;
    type State = Chain;

    fn process(&self, note: Note, cx: &mut Context<'_, Self>) {
        let dice = cx.random();
        cx.emit(Line::Noted { note, dice });
    }
}

impl Handler for Ledger {
    type Request = u32;
    type Answer = Chain;

    fn handle(&self, id: u32, cx: &mut Context<'_, Self>) -> Chain {
        let chain = advance(id, &mut cx.state());
        cx.emit(Line::Answered { key: *cx.key(), id, chain });
        fail_on_some(id);
        chain
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    /// No answers, so the job may roll back under its reader.
    SourceOnly,
    RequestsOnly,
    RequestsAndPushes,
}

/// What the clients of one run were told.
#[derive(Default)]
struct Seen {
    answers: Vec<(u32, Chain)>,
    acknowledged: Vec<Note>,
    lines: Vec<Line>,
}

pub(super) fn suite(seed: u64) -> Chaos {
    let mut random = Rng::with_seed(seed ^ 0xc11e);
    let kinds =
        [Kind::SourceOnly, Kind::RequestsOnly, Kind::RequestsAndPushes, Kind::RequestsAndPushes];
    let (kind, expands, keys) = (kinds[random.usize(..4)], random.bool(), random.u32(1..=5));
    let count = if kind == Kind::SourceOnly { 0 } else { random.u32(30..90) };
    let requests: Vec<_> = (0..count).map(|id| (random.u32(..keys), id)).collect();
    let mut suite = Chaos::new(move || job(kind, expands))
        // The simulator has its own store and nodes. With these settings, pushes travel as in a cluster.
        .configure(|config| config.store("simulated").cluster(Cluster::new()));
    suite.read.push("lines".to_owned());
    suite.casts.push(Box::new(move |io| cast(kind, requests.clone(), io)));
    match kind {
        Kind::SourceOnly => suite = suite.source("notes", (0..NOTES).map(|number| (0u32, number))),
        Kind::RequestsAndPushes => suite.pushed.push("notes".to_owned()),
        Kind::RequestsOnly => {}
    }
    suite
}

fn job(kind: Kind, expands: bool) -> Job {
    let job = Job::new("chaos");
    let lines = match kind {
        Kind::SourceOnly => job
            .source("notes", IterSource::<Note>::new([]))
            .key_by(|it| it.0)
            .process("ledger", Ledger),
        Kind::RequestsOnly => job.serve("ledger", Ledger).1,
        Kind::RequestsAndPushes => {
            job.input::<Note>("notes").1.key_by(|it| it.0).serve("ledger", Ledger).1
        }
    };
    let lines = if expands {
        lines.flat_map(|line| [None, Some(line), None]).filter_map(|it| it)
    } else {
        lines
    };
    drop(lines.reader("lines"));
    job
}

fn cast(kind: Kind, requests: Vec<(u32, u32)>, io: ClientIo) -> Cast {
    let seen = Arc::new(Mutex::new(Seen::default()));
    let model = |id, chain: &mut Chain| {
        fail_on_some(id);
        advance(id, chain)
    };
    let (mut clients, witnessed) =
        (Clients::new("ledger", requests, model).reading(|it| *it), seen.clone());
    clients.witness =
        Some(Arc::new(move |&key, &chain| witnessed.lock().answers.push((key, chain))));
    let Cast { work, judge, .. } = Arc::new(clients).cast(io.clone());
    let pushers = if kind == Kind::RequestsAndPushes { 0..PUSHERS } else { 0..0 };
    let pushers = pushers.map(|pusher| push(pusher, io.clone(), seen.clone()).boxed());
    if kind == Kind::SourceOnly {
        seen.lock().acknowledged = (0..NOTES).map(|number| (0, number)).collect();
    }
    Cast {
        work: join_all(pushers.chain([work])).map(drop).boxed(),
        watch: read(io, seen.clone()).boxed(),
        judge: Box::new(move |finished| {
            judge(finished).and_then(|()| check(&seen.lock(), finished))
        }),
    }
}

async fn push(pusher: u32, io: ClientIo, seen: Arc<Mutex<Seen>>) {
    for first in (0..NOTES).step_by(2) {
        io.conditions.linger(14).await;
        let notes = vec![(pusher, first), (pusher, first + 1)];
        match io.ask("notes", NewRequest::push(notes.clone()), None).await {
            Some(Ok(_)) => seen.lock().acknowledged.extend(notes),
            Some(Err(error)) => io.complain(format!("a push failed: {error}")),
            None => {}
        }
    }
}

/// Each read is on another node, and may go back as far as the last acknowledgement.
async fn read(io: ClientIo, seen: Arc<Mutex<Seen>>) {
    let ask = |operation| io.ask("lines", NewRequest::new(0, operation), None);
    let mut given_up = 0;
    loop {
        io.conditions.linger(4).await;
        let known = seen.lock().lines.len();
        let from = [None, Some(given_up), Some(known), Some(known)][io.roll(4)];
        let read = Read::Output { from: from.map(|it| it as u64), acknowledged: 0 };
        let must_acknowledge = match ask(Operation::Read(read))
            .await
            .map(|it| it?.get::<Fetched<Line>>().cloned())
        {
            Some(Ok(Fetched { first, records })) => {
                let (lines, first) = (&mut seen.lock().lines, first as usize);
                let again = lines.get(first..).filter(|_| from.is_none_or(|from| from == first));
                if again.is_none_or(|again| again.iter().zip(&records).any(|(old, new)| old != new))
                {
                    return io.complain(format!(
                        "a reader was given other records from offset {first} than before"
                    ));
                }
                lines.extend(records.iter().skip(known - first));
                records.is_empty()
            }
            Some(Err(error)) if error.kind() == ErrorKind::Busy => true,
            Some(Err(error)) => return io.complain(format!("a reader failed: {error}")),
            None => false,
        };
        if must_acknowledge || io.roll(3) == 0 {
            given_up = seen.lock().lines.len();
            if let Some(Err(error)) = ask(Operation::Acknowledge(given_up as u64)).await {
                return io.complain(format!("a reader could not acknowledge: {error}"));
            }
        }
    }
}

/// The output must be one unbroken history, which holds all that clients were told.
fn check(seen: &Seen, finished: bool) -> Result<(), String> {
    let (mut chains, mut ids) = (BTreeMap::<u32, Vec<Chain>>::new(), BTreeSet::new());
    let mut places = BTreeMap::new();
    for (place, &line) in seen.lines.iter().enumerate() {
        let fits = match line {
            Line::Noted { note, .. } => places.insert(note, place).is_none(),
            Line::Answered { key, id, chain } => {
                let before = chains.entry(key).or_default();
                let follows = advance(id, &mut before.last().copied().unwrap_or_default()) == chain;
                before.push(chain);
                follows && ids.insert(id) && id % 11 != 10
            }
        };
        if !fits {
            return Err(format!(
                "{line:?} is in the output twice, out of order, or though it failed"
            ));
        }
    }
    for (key, chain) in &seen.answers {
        let found = chains.get(key).and_then(|all| all.get(chain.0 as usize - 1));
        if found.map_or(finished, |found| found != chain) {
            return Err(format!("key {key} answered {chain:?}, and its output has {found:?}"));
        }
    }
    let mut last = BTreeMap::new();
    for note in &seen.acknowledged {
        if places.get(note).map_or(finished, |place| last.insert(note.0, place) > Some(place)) {
            return Err(format!("the note {note:?} was acknowledged, and is lost or out of order"));
        }
    }
    Ok(())
}
