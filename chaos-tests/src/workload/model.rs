//! What a built-in workload must output, worked out without the runtime.

use std::collections::{BTreeMap, BTreeSet};

use standfast::DeadLetter;

use super::{Blueprint, Hop, LAG_MS, Stage, Traveller, WINDOW_MS, mix, refusal};
use crate::Outputs;

pub(super) fn right_of(path: u64, stage: usize) -> u64 {
    mix(path, 1000 + stage as u64)
}

pub(super) fn expansion(
    id: u32,
    path: u64,
    one_in: u32,
    copies: u64,
) -> impl Iterator<Item = u64> + Send {
    (0..if id % one_in == 1 { copies } else { 1 }).map(move |copy| mix(path, copy))
}

/// The steps of each operator and key.
type Histories = BTreeMap<(usize, u32), BTreeMap<u32, Hop>>;

/// If the run ended early, what it did output must still be right.
pub(super) fn check(blueprint: &Blueprint, outputs: &Outputs) -> Result<(), String> {
    let finished = outputs.report.is_some();
    let input = || blueprint.sources.iter().flatten();
    let mut expected: Vec<_> =
        input().filter(|it| !it.poisonous).map(|it| (it.id, it.path)).collect();
    let (mut histories, mut delivered) = (Histories::new(), 0);
    let letters = if blueprint.poison { outputs.of::<DeadLetter>("letters") } else { &[] };
    let (refused, letters): (Vec<_>, Vec<_>) = letters.iter().partition(|it| it.operator == "end");
    let read = |letter: &&DeadLetter| {
        serde_json::from_str(&letter.record).ok().filter(|it| refusal(it).is_some())
    };
    let refused: Vec<Traveller> =
        refused.iter().map(read).collect::<Option<_>>().ok_or("a wanted record was set aside")?;
    let mut check_sink = |name: &str, expected: &[(u32, u64)]| {
        // A refused record is delivered too, as a dead letter.
        let records =
            [outputs.of::<Traveller>(name), if name == "end" { &refused } else { &[] }].concat();
        delivered += records.len();
        records
            .iter()
            .flat_map(|record| &record.trail)
            .try_for_each(|hop| note(&mut histories, *hop))?;
        same(name, records.iter().map(|it| (it.id, it.path)), expected.iter().copied(), finished)
    };
    for (number, stage) in blueprint.stages.iter().enumerate() {
        let each = expected.iter().copied();
        expected = match *stage {
            Stage::Diamond { .. } => {
                each.flat_map(|(id, path)| [(id, path), (id, right_of(path, number))]).collect()
            }
            Stage::Expand { one_in, copies } => each
                .flat_map(|(id, path)| expansion(id, path, one_in, copies).map(move |it| (id, it)))
                .collect(),
            Stage::Tap => {
                check_sink(&format!("tap{number}"), &expected).map(|()| each.collect())?
            }
            _ => continue,
        };
    }
    check_sink("end", &expected)?;

    let (windows, late) =
        if blueprint.windows { windows(&blueprint.sources[0]) } else { (Vec::new(), 0) };
    if blueprint.windows {
        same("windows", outputs.of("windows").iter().copied(), windows.iter().copied(), finished)?;
    }
    let poisonous: Vec<_> = input().filter(|it| it.poisonous).map(|it| it.id).collect();
    if blueprint.poison {
        let id_of = |letter: &DeadLetter| {
            serde_json::from_str::<(u32, Traveller)>(&letter.record).map_or(u32::MAX, |it| it.1.id)
        };
        same("letters", letters.into_iter().map(id_of), poisonous.iter().copied(), finished)?;
    }
    let Some(report) = &outputs.report else { return Ok(()) };
    histories.iter().try_for_each(|(&(stage, key), history)| replay(stage, key, history))?;
    let counted = [report.records_in, report.records_out, report.late, report.dead_letters];
    let truth = [
        input().count(),
        delivered + windows.len() + poisonous.len(),
        late,
        poisonous.len() + refused.len(),
    ];
    match counted.map(|count| count as usize) == truth {
        true => Ok(()),
        false => Err(format!(
            "the job counted {counted:?} records in, out, late and dead, not {truth:?}"
        )),
    }
}

fn same<T: Ord + std::fmt::Debug>(
    sink: &str,
    found: impl Iterator<Item = T>,
    expected: impl Iterator<Item = T>,
    finished: bool,
) -> Result<(), String> {
    let mut missing: BTreeSet<_> = expected.collect();
    for record in found {
        if !missing.remove(&record) {
            return Err(format!(
                "the sink `{sink}` got {record:?} twice, or should not have got it"
            ));
        }
    }
    match missing.first().filter(|_| finished) {
        Some(first) => {
            Err(format!("the sink `{sink}` lacks {} records, such as {first:?}", missing.len()))
        }
        None => Ok(()),
    }
}

fn note(histories: &mut Histories, hop: Hop) -> Result<(), String> {
    match *histories.entry((hop.stage, hop.key)).or_default().entry(hop.step).or_insert(hop) == hop
    {
        true => Ok(()),
        false => Err(format!(
            "the history of count{}, key {}, forks at step {}",
            hop.stage, hop.key, hop.step
        )),
    }
}

fn replay(stage: usize, key: u32, history: &BTreeMap<u32, Hop>) -> Result<(), String> {
    let (mut hash, mut items, mut last_ids) = (0, BTreeSet::new(), BTreeMap::new());
    for (step, hop) in (1..).zip(history.values()) {
        hash = mix(mix(hash, hop.id.into()), hop.dice);
        if !items.remove(&(hop.dice % 4)) {
            items.insert(hop.dice % 4);
        }
        if (hop.step, hop.hash, hop.items) != (step, hash, items.len()) {
            return Err(format!(
                "step {step} of count{stage}, key {key}, does not follow from its history"
            ));
        }
        // Only the first stage is sure to get each source's records in order.
        if stage == 0 && last_ids.insert(hop.id / 1000, hop.id) > Some(hop.id) {
            return Err(format!("record {} was overtaken by a later one of its source", hop.id));
        }
    }
    Ok(())
}

/// The windows of one source, and how many of its records are late.
fn windows(records: &[Traveller]) -> (Vec<(u32, i64, u32)>, usize) {
    let (mut sums, mut late, mut watermark) = (BTreeMap::new(), 0, i64::MIN);
    for record in records {
        let start = record.time.div_euclid(WINDOW_MS) * WINDOW_MS;
        if start + WINDOW_MS <= watermark {
            late += 1;
        } else {
            *sums.entry((record.id % 3, start)).or_insert(0) += record.id + 1;
        }
        watermark = watermark.max(record.time - LAG_MS);
    }
    (sums.into_iter().map(|((key, start), sum)| (key, start, sum)).collect(), late)
}
