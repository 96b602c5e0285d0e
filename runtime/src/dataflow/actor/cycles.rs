//! Finding calls that wait for each other, by Chandy, Misra and Haas's chasing of edges.
//!
//! The last thing to close such a cycle is always a call that arrives at a busy instance. So that sends a wave of
//! probes after the calls of the instance's handler, which each instance passes on once. If a probe comes back,
//! one call is withdrawn. All probes of a cycle choose the same. Another wave follows, for the cycles that are left.
//!
//! A transaction that a handler waits for counts as a call to each of its instances.

use standfast_replication::Probe;

use super::mail::{Address, Content, CycleProbe, Instance, Name};
use super::mailboxes::{Mailboxes, PROBE};
use super::post::Post;
use super::run::Run;
use crate::base::error::{Error, ErrorKind};
use crate::base::time::Timestamp;
use crate::dataflow::logic::Turn;

/// So many instances of a cycle are named.
const MOST_NAMED: usize = 16;

/// A handler with more calls than this is *wide*. Its own waves stand for all that reach it, and are so far apart
/// that it sends about this many probes a millisecond, however many instances wait for it.
const WIDE: usize = 16;

pub(super) struct Chase<'a, 'b> {
    pub(super) actor: &'a Name,
    pub(super) mailboxes: &'a mut Mailboxes,
    pub(super) post: &'a mut Post,
    pub(super) turn: &'a mut Turn<'b>,
}

fn count_calls(run: &Run) -> usize {
    run.waits.iter().map(|wait| wait.1.instances().len()).sum()
}

impl Chase<'_, '_> {
    /// Has a wave begin at `at` soon, if that waits for any call.
    pub(super) fn plan(&mut self, at: &Address) {
        let calls = self.mailboxes.runs.load(at).map_or(0, count_calls);
        if calls > 0 {
            let (now, period) = (self.turn.now.as_millis(), calls.div_ceil(WIDE) as i64);
            let due = Timestamp::from_millis(now + (-now).rem_euclid(period));
            self.mailboxes.set_alarm(&(due, at.clone(), PROBE), self.turn);
        }
    }

    pub(super) fn begin(mut self, at: &Address) {
        let is_wide = self.mailboxes.runs.load(at).is_some_and(|run| count_calls(run) > WIDE);
        let wave = self.turn.random.u64(..);
        self.pass_on(at, &CycleProbe { wave, is_wide, path: Vec::new(), victim: None });
    }

    pub(super) fn take(mut self, at: &Address, mut probe: CycleProbe) {
        let Some(&(_, call)) = probe.path.last() else { return };
        let here = Instance { actor: self.actor.clone(), address: at.clone() };
        let is_queued = self.mailboxes.has_call(at, call);
        let Some(run) = self.mailboxes.runs.load(at) else { return };
        if is_queued && probe.victim.as_ref().is_none_or(|victim| call > victim.0) {
            probe.victim = Some((call, here.clone()));
        }
        let (is_waiting, (first, first_call)) =
            (is_queued || run.letter.call() == Some(call), &probe.path[0]);
        if *first == here {
            if let Some((victim, holder)) = &probe.victim
                && is_waiting
                && run.awaited(*first_call).is_some()
            {
                Probe::CycleFound.hit();
                let withdraw = Content::Withdraw(*victim, Box::new(describe(&probe)));
                self.post.send(holder, withdraw, self.turn.flow);
            }
            return self.plan(at);
        }
        let is_new = run.probed != Some(probe.wave) && probe.path.iter().all(|it| it.0 != here);
        match count_calls(run) {
            calls if calls == 0 || !is_new || !is_waiting => {}
            calls if calls > WIDE && !probe.is_wide => self.plan(at),
            _ => {
                self.pass_on(at, &probe);
                if let Some(run) = self.mailboxes.take_run(at) {
                    self.mailboxes.put_run(at, Run { probed: Some(probe.wave), ..run });
                }
            }
        }
    }

    fn pass_on(&mut self, at: &Address, probe: &CycleProbe) {
        let Some(run) = self.mailboxes.runs.load(at) else { return };
        let here = Instance { actor: self.actor.clone(), address: at.clone() };
        for (step, wait) in &run.waits {
            for to in wait.instances() {
                let mut probe = Box::new(probe.clone());
                probe.path.push((here.clone(), run.step_id(*step)));
                self.post.send(to, Content::Probe(probe), self.turn.flow);
            }
        }
    }
}

fn describe(probe: &CycleProbe) -> Error {
    let mut names: Vec<_> = probe.path.iter().take(MOST_NAMED).map(|it| it.0.to_string()).collect();
    if probe.path.len() > MOST_NAMED {
        names.push(format!("{} more", probe.path.len() - MOST_NAMED));
    }
    names.extend(names.first().cloned());
    let message = format!(
        "this call could never return, as these instances wait for each other: {}",
        names.join(" -> ")
    );
    Error::new(ErrorKind::Deadlock, message)
}
