//! The actors of the built-in workload. Each instance keeps a record of all that it has done.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures::future::{OptionFuture, join};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use standfast::{Actor, AsyncCall, Cx, Emits, ErrorKind, Failure, Handles, When};

pub(super) const TICKS: u32 = 3;

/// An instance: which of the two actors, and its key. The stream counts as a third actor.
pub(super) type Place = (u8, u8);
/// A tour, and how many stops of it came before.
pub(super) type Visit = (u32, usize);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Station<const SIDE: u8> {
    pub(super) log: Log,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Log {
    /// How many handlers have ended.
    pub(super) version: u32,
    pub(super) starts: u32,
    /// How many notes it has sent to each instance, and the numbers of those that it has had from each.
    pub(super) sent: BTreeMap<Place, u32>,
    pub(super) received: BTreeMap<Place, Vec<u32>>,
    /// Each with the receipt of its effect, if it had one.
    pub(super) visits: Vec<(Visit, Option<u64>)>,
    pub(super) rings: Vec<Visit>,
    pub(super) ticks: u32,
    pub(super) detours: Vec<Visit>,
    pub(super) echoes: Vec<Visit>,
}

impl<const SIDE: u8> Actor for Station<SIDE> {
    type Key = u8;

    async fn started(&mut self, cx: &Cx<Self>) {
        self.log.starts += 1;
        cx.set_timer("tick", When::Every(Duration::from_millis(7)), Tick);
    }
}

impl<const SIDE: u8> Emits for Station<SIDE> {
    type Record = Visit;
}

/// What a handler does at one stop of a tour.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Stop {
    pub(super) place: Place,
    /// It tells these before it waits, and again after.
    pub(super) notes: Vec<Place>,
    pub(super) sleep_ms: Option<u64>,
    pub(super) charges: bool,
    /// A call that it gives up after a while.
    pub(super) detour: Option<Place>,
    pub(super) rings: bool,
    pub(super) panics: bool,
}

/// Is passed from stop to stop by calls. The answer has the receipt of each stop that was reached.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Tour {
    pub(super) visit: Visit,
    pub(super) stops: Vec<Stop>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Note(pub(super) Place, pub(super) u32);
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Ring(Visit);
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Tick;
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Detour(Visit);
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Echo(pub(super) Visit);

/// The world outside: the idempotency keys under which each visit was charged.
#[derive(Clone, Default)]
pub(super) struct Till(pub(super) Arc<Mutex<BTreeMap<Visit, BTreeSet<String>>>>);

async fn charge(till: Arc<Till>, visit: Visit, call: AsyncCall) -> Result<u64, Failure> {
    till.0.lock().entry(visit).or_default().insert(call.idempotency_key());
    tokio::time::sleep(Duration::from_millis(u64::from(visit.0 % 4))).await;
    if visit.0.is_multiple_of(5) && call.attempt() == 1 {
        return Err(Failure::transient("the till is busy"));
    }
    Ok(super::mix(visit.0.into(), call.attempt().into()))
}

/// Sends to an instance of either actor.
macro_rules! send {
    ($cx:ident.$how:ident($place:expr, $message:expr)) => {
        match $place {
            (0, key) => $cx.$how(&Station::<0>::at(key), $message),
            (_, key) => $cx.$how(&Station::<1>::at(key), $message),
        }
    };
}

impl<const SIDE: u8> Station<SIDE> {
    fn tell_all(&mut self, places: &[Place], cx: &Cx<Self>) {
        for &place in places {
            let sent = self.log.sent.entry(place).or_default();
            send!(cx.tell(place, Note((SIDE, *cx.key()), *sent)));
            *sent += 1;
        }
    }
}

impl<const SIDE: u8> Handles<Tour> for Station<SIDE> {
    type Answer = Result<Vec<Option<u64>>, standfast::Error>;

    async fn handle(&mut self, Tour { visit, mut stops }: Tour, cx: &Cx<Self>) -> Self::Answer {
        let stop = stops.remove(0);
        if stop.panics {
            // Unlike `panic!`, this prints nothing.
            std::panic::resume_unwind(Box::new("a poison stop"));
        }
        self.tell_all(&stop.notes, cx);
        let (till, name) = (cx.shared::<Till>(), format!("{visit:?}"));
        let sleep = stop.sleep_ms.map(|ms| cx.sleep(Duration::from_millis(ms)));
        let effect =
            stop.charges.then(|| cx.effect("charge", move |call| charge(till, visit, call)));
        let (slept, receipt) = join(OptionFuture::from(sleep), OptionFuture::from(effect)).await;
        let mut receipts = vec![slept.transpose().and(receipt.transpose())?];
        if let Some(place) = stop.detour {
            let _ =
                cx.timeout(Duration::from_millis(2), send!(cx.call(place, Detour(visit)))).await;
        }
        if let Some(place) = stops.first().map(|next| next.place) {
            match send!(cx.call(place, Tour { visit: (visit.0, visit.1 + 1), stops })).await {
                Ok(further) => receipts.extend(further?),
                Err(error) if matches!(error.kind(), ErrorKind::Deadlock | ErrorKind::Operator) => {
                }
                Err(error) => return Err(error),
            }
        }
        self.tell_all(&stop.notes, cx);
        cx.set_timer(&name, When::After(Duration::from_millis(1 + cx.random() % 20)), Ring(visit));
        if !stop.rings {
            cx.cancel_timer(&name);
        }
        cx.emit(visit);
        self.log.visits.push((visit, receipts[0]));
        self.log.version += 1;
        Ok(receipts)
    }
}

/// A handler that only adds to the log.
macro_rules! logs {
    ($($message:ty: |$pattern:pat_param, $log:ident, $cx:pat_param| $change:expr;)*) => {$(
        impl<const SIDE: u8> Handles<$message> for Station<SIDE> {
            type Answer = ();

            async fn handle(&mut self, $pattern: $message, $cx: &Cx<Self>) {
                let $log = &mut self.log;
                $change;
                $log.version += 1;
            }
        }
    )*};
}

logs! {
    Note: |Note(from, number), log, _| log.received.entry(from).or_default().push(number);
    Ring: |Ring(visit), log, _| log.rings.push(visit);
    Detour: |Detour(visit), log, _| log.detours.push(visit);
    Echo: |Echo(visit), log, _| log.echoes.push(visit);
    Tick: |Tick, log, cx| {
        log.ticks += 1;
        if log.ticks == TICKS {
            cx.cancel_timer("tick");
        }
    };
}
