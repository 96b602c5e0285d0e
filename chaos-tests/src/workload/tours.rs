//! The built-in workload of actors: tours that call from instance to instance, in circles too, while notes,
//! effects and timers go on beside them. The client checks the instances' logs against the tours that it ordered.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::pin::pin;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use fastrand::Rng;
use futures::future::{join, select, try_join_all};
use standfast::{ActorBuilder, Actors, ErrorKind, IterSource, Job};

use super::actors::{
    Detour, Echo, Log, Note, Place, Ring, Station, Stop, TICKS, Tick, Till, Tour, Visit,
};
use crate::{Chaos, retry};

const CLIENTS: usize = 4;
const STREAM: Place = (2, 0);
const FED: u32 = 24;

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error + Send + Sync>>;
/// The receipts of the stops that a tour reached.
type Reached = Vec<Option<u64>>;

struct Stations {
    left: Actors<Station<0>>,
    right: Actors<Station<1>>,
    keys: u8,
}

fn make_tours(random: &mut Rng, keys: u8) -> Vec<Tour> {
    let place = |random: &mut Rng| (random.u8(..2), random.u8(..keys));
    let stop = |random: &mut Rng| Stop {
        place: place(random),
        notes: [place(random), place(random)].repeat(random.usize(..3)),
        sleep_ms: (random.u8(..4) == 0).then(|| random.u64(..6)),
        charges: random.u8(..3) == 0,
        detour: (random.u8(..5) == 0).then(|| place(random)),
        rings: random.bool(),
        panics: random.u8(..16) == 0,
    };
    let count = random.u32(8..20);
    (0..count)
        .map(|id| Tour {
            visit: (id, 0),
            stops: (0..random.u8(1..=4)).map(|_| stop(random)).collect(),
        })
        .collect()
}

pub(super) fn suite(seed: u64) -> Chaos {
    let mut random = Rng::with_seed(seed ^ 0xac70);
    let keys = random.u8(1..=4);
    let tours = make_tours(&mut random, keys);
    let fed = (0..FED).map(move |number| {
        ((number % u32::from(keys)) as u8, Note(STREAM, number / u32::from(keys)))
    });
    let suite = Chaos::with_client(move || {
        let job = Job::new("chaos");
        let till = Till::default();
        job.share(till.clone());
        let notes = job.source("notes", IterSource::<(u8, Note)>::new([])).keyed();
        let (left, visits) = station::<0>(&job, "left").takes(notes).add_with_stream();
        let echoes = visits.map(move |visit| (visit.1 as u8 % keys, Echo(visit))).keyed();
        let (right, visits) = station::<1>(&job, "right").takes(echoes).add_with_stream();
        visits.for_each("visits", drop);
        (job, client(Stations { left, right, keys }, tours.clone(), till))
    });
    suite.source("notes", fed).sink::<Visit>("visits").check(|outputs| {
        let mut visits = outputs.of::<Visit>("visits").to_vec();
        visits.sort();
        visits
            .windows(2)
            .find(|pair| pair[0] == pair[1])
            .map_or(Ok(()), |pair| Err(format!("{:?} was emitted twice", pair[0])))
    })
}

fn station<const SIDE: u8>(job: &Job, name: &str) -> ActorBuilder<Station<SIDE>> {
    job.actor(name)
        .handles::<Tour>()
        .handles::<Note>()
        .handles::<Ring>()
        .handles::<Tick>()
        .handles::<Detour>()
}

impl Stations {
    async fn go(&self, tour: &Tour) -> Outcome<Reached> {
        let (name, timeout) =
            (tour.visit.0.to_string(), Duration::from_millis([5, 80][tour.visit.0 as usize % 2]));
        let answer = match tour.stops[0].place {
            (0, key) => {
                retry(|| self.left.ask(key, tour.clone()).once(&name).timeout(timeout)).await
            }
            (_, key) => {
                retry(|| self.right.ask(key, tour.clone()).once(&name).timeout(timeout)).await
            }
        };
        match answer {
            Err(error) if error.kind() == ErrorKind::Operator && tour.stops[0].panics => {
                Ok(Vec::new())
            }
            answer => Ok(answer??),
        }
    }

    async fn logs(&self) -> Outcome<BTreeMap<Place, Log>> {
        let mut logs = BTreeMap::new();
        for key in 0..self.keys {
            let (left, right) =
                join(retry(|| self.left.get(key)), retry(|| self.right.get(key))).await;
            logs.extend(
                left?
                    .map(|it| ((0, key), it.log))
                    .into_iter()
                    .chain(right?.map(|it| ((1, key), it.log))),
            );
        }
        Ok(logs)
    }
}

/// Follows one instance for ever, and notes the version that it has come to.
async fn watch(left: &Actors<Station<0>>, latest: &AtomicU32) -> Outcome {
    let mut states = left.watch(0);
    loop {
        let seen = match states.next().await {
            Err(error) if error.kind() == ErrorKind::Stopped => continue,
            state => state?.map_or(0, |it| it.log.version),
        };
        if seen < latest.swap(seen, Relaxed) {
            return Err(format!("a watcher went back to version {seen}").into());
        }
    }
}

async fn client(stations: Stations, tours: Vec<Tour>, till: Till) -> Outcome {
    let watched = AtomicU32::new(0);
    let work = async {
        let lane = async |first: usize| -> Outcome<Vec<(&Tour, Reached)>> {
            let mut done = Vec::new();
            for tour in tours.iter().skip(first).step_by(CLIENTS) {
                tokio::time::sleep(Duration::from_millis(u64::from(tour.visit.0 * 7 % 23))).await;
                done.push((tour, stations.go(tour).await?));
            }
            Ok(done)
        };
        let done = try_join_all((0..CLIENTS).map(lane)).await?.concat();
        // What timers, streams and the watcher have yet to do, they must do in the end.
        let mut lacking = String::new();
        for pause_ms in (0..80).map(|round| 5 + round) {
            retry(|| stations.left.idle()).await?;
            let logs = stations.logs().await?;
            match check(&done, &logs, &till, stations.keys) {
                Ok(()) if logs[&(0, 0)].version == watched.load(Relaxed) => return Ok(()),
                Ok(()) => "the watcher has missed the last state".clone_into(&mut lacking),
                Err(Finding::Lacking(what)) => lacking = what,
                Err(Finding::Wrong(what)) => return Err(what.into()),
            }
            tokio::time::sleep(Duration::from_millis(pause_ms)).await;
        }
        Err(lacking.into())
    };
    select(pin!(work), pin!(watch(&stations.left, &watched))).await.factor_first().0
}

enum Finding {
    Wrong(String),
    /// It may yet come.
    Lacking(String),
}

/// `found` must have each of `due` once, and beside those only some of `allowed`.
fn each_once<T: Ord + Debug>(
    what: &str,
    mut found: Vec<T>,
    due: &[T],
    allowed: &[T],
) -> Result<(), Finding> {
    found.sort();
    let is_wrong = |(place, it): &(usize, &T)| {
        found.get(place + 1) == Some(it) || !(due.contains(it) || allowed.contains(it))
    };
    if let Some((_, wrong)) = found.iter().enumerate().find(is_wrong) {
        return Err(Finding::Wrong(format!(
            "the {what} {wrong:?} happened twice, or should not have"
        )));
    }
    due.iter()
        .find(|it| !found.contains(it))
        .map_or(Ok(()), |it| Err(Finding::Lacking(format!("the {what} {it:?} is lost"))))
}

fn check(
    done: &[(&Tour, Reached)],
    logs: &BTreeMap<Place, Log>,
    till: &Till,
    keys: u8,
) -> Result<(), Finding> {
    let (mut visits, mut rings, mut detours, mut echoes) =
        (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    let mut notes = BTreeMap::<(Place, Place), u32>::new();
    for (tour, reached) in done {
        for (depth, (stop, &receipt)) in tour.stops.iter().zip(reached).enumerate() {
            let visit = (tour.visit.0, depth);
            visits.push((stop.place, (visit, receipt)));
            rings.extend(stop.rings.then_some((stop.place, visit)));
            detours.extend(stop.detour.map(|place| (place, visit)));
            echoes.extend((stop.place.0 == 0).then_some(((1, depth as u8 % keys), visit)));
            for &to in &stop.notes {
                *notes.entry((stop.place, to)).or_default() += 2;
            }
        }
    }
    for number in 0..FED {
        *notes.entry((STREAM, (0, (number % u32::from(keys)) as u8))).or_default() += 1;
    }
    if let Some((visit, _)) = till.0.lock().iter().find(|(_, keys)| keys.len() > 1) {
        return Err(Finding::Wrong(format!("the visit {visit:?} was charged under two keys")));
    }
    for (&to, log) in logs {
        for (&from, numbers) in &log.received {
            if !numbers.iter().copied().eq(0..numbers.len() as u32)
                || Some(numbers.len() as u32) > notes.get(&(from, to)).copied()
            {
                return Err(Finding::Wrong(format!(
                    "the notes from {from:?} came to {to:?} as {numbers:?}"
                )));
            }
        }
        if log.starts != 1 || log.ticks > TICKS {
            return Err(Finding::Wrong(format!(
                "{to:?} started {} times, and ticked {}",
                log.starts, log.ticks
            )));
        }
    }
    let all = |of: fn(&Log) -> &Vec<Visit>| {
        logs.iter().flat_map(|(&at, log)| of(log).iter().map(move |&it| (at, it))).collect()
    };
    let found = logs.iter().flat_map(|(&at, log)| log.visits.iter().map(move |&it| (at, it)));
    each_once("visit", found.collect(), &visits, &[])?;
    // A call that is withdrawn from a cycle has no effect.
    each_once("detour", all(|log| &log.detours), &[], &detours)?;
    each_once("ring", all(|log| &log.rings), &rings, &[])?;
    each_once("echo", all(|log| &log.echoes), &echoes, &[])?;
    let count = |(from, to): &(Place, Place)| Some(logs.get(to)?.received.get(from)?.len() as u32);
    if let Some((pair, sent)) = notes.iter().find(|(pair, sent)| count(pair) != Some(**sent)) {
        return Err(Finding::Lacking(format!(
            "of {sent} notes between {pair:?}, {:?} have come",
            count(pair)
        )));
    }
    let slow = logs.iter().find(|(_, log)| log.ticks < TICKS);
    slow.map_or(Ok(()), |(at, _)| {
        Err(Finding::Lacking(format!("the interval of {at:?} has stopped")))
    })
}
