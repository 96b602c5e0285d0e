//! Dropping the state of keys that have fallen silent.

use std::time::Duration;

use super::context::Tables;
use super::timers::Owner;
use super::{Context, Expiry, Operator, Timer};
use crate::base::time::Timestamp;

/// Stands for the expiry of a key whose last record is not known. Its timer fires as soon as the
/// clock has any time, and the key's life counts from then.
const UNKNOWN: Timestamp = Timestamp::from_millis(i64::MIN + 1);

#[inline]
pub(super) fn extend_life<O: Operator>(expiry: Expiry, cx: &mut Context<'_, O>) {
    let (key, from) = (cx.key(), if expiry.event { cx.time() } else { cx.now() });
    let (until, expiries) = (from + expiry.after, &mut cx.tables().expiries);
    let before = expiries.load(key).copied();
    if before < Some(until) {
        expiries.insert(key, until);
    }
    if before.is_none() {
        cx.set_timer_for(Owner::Expiry, expiry.timer(until));
    }
}

pub(super) fn expire<O: Operator>(
    operator: &O,
    timer: Timer,
    expiry: Option<Expiry>,
    cx: &mut Context<'_, O>,
) {
    let key = cx.key();
    match (cx.tables().expiries.load(key).copied(), expiry) {
        (Some(UNKNOWN), Some(expiry)) => {
            let until = if expiry.event { cx.watermark() } else { cx.now() } + expiry.after;
            cx.tables().expiries.insert(key, until);
            return cx.set_timer_for(Owner::Expiry, expiry.timer(until));
        }
        (Some(until), Some(expiry)) if until > timer.time() => {
            return cx.set_timer_for(Owner::Expiry, expiry.timer(until));
        }
        (_, Some(_)) => {
            operator.on_expiry(cx);
            cx.state().discard();
            for collection in &mut cx.tables().collections {
                collection.clear(key);
            }
        }
        // The job no longer asks for expiry.
        (_, None) => {}
    }
    cx.tables().expiries.remove(key);
}

/// Has restored keys expire under `expiry`. Those that did so on the same clock did after `before`.
pub(super) fn start_counting<O: Operator>(
    expiry: Expiry,
    before: Option<Duration>,
    tables: &mut Tables<O>,
) {
    let Tables { values, collections, expiries, timers, .. } = tables;
    timers.cancel_expiries();
    let counted = expiries.take_all();
    let mut count = |key: &O::Key, until: Timestamp| {
        if expiries.load(key).is_none() {
            expiries.put(key, until);
            timers.restore(expiry.timer(until), Owner::Expiry, key);
        }
    };
    for (key, until) in counted.into_rows() {
        count(
            &key,
            before
                .filter(|_| until != UNKNOWN)
                .map_or(UNKNOWN, |before| until - before + expiry.after),
        );
    }
    values.each_row(|key, _| count(key, UNKNOWN));
    for collection in collections.iter() {
        collection.each_owner(&mut |key| count(key, UNKNOWN));
    }
}
