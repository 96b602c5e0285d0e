//! Finding calls that wait for each other, by Chandy, Misra and Haas's chasing of edges.
//!
//! The last thing to close such a cycle is always a call that arrives at a busy instance. So that sends a
//! probe after the calls of the instance's handler, which each instance passes on in turn. If the probe comes back,
//! one call is withdrawn. All probes of a cycle choose the same.

use standfast_replication::Probe;

use super::mail::{Address, Content, CycleProbe, Instance, Name, StepId};
use super::mailboxes::Mailboxes;
use super::post::Post;
use super::run::Wait;
use crate::base::error::{Error, ErrorKind};
use crate::dataflow::flow::Flow;

/// So many instances of a cycle are named.
const MOST_NAMED: usize = 16;

pub(super) struct Chase<'a> {
    pub(super) actor: &'a Name,
    pub(super) mailboxes: &'a mut Mailboxes,
    pub(super) post: &'a mut Post,
    pub(super) flow: &'a mut Flow,
}

impl Chase<'_> {
    /// `call` has been put into the mailbox of `at`.
    pub(super) fn begin(mut self, at: &Address, call: StepId) {
        let here = Instance { actor: self.actor.clone(), address: at.clone() };
        self.pass_on(
            &here,
            &CycleProbe { origin: call, path: Vec::new(), victim: (call, here.clone()) },
        );
    }

    pub(super) fn take(mut self, at: &Address, mut probe: CycleProbe) {
        let (Some((first, first_call)), Some(&(_, call))) = (probe.path.first(), probe.path.last())
        else {
            return;
        };
        let here = Instance { actor: self.actor.clone(), address: at.clone() };
        let is_queued = self.mailboxes.has_call(at, call);
        let Some(run) = self.mailboxes.runs.load(at) else { return };
        if *first == here {
            if call == probe.origin && is_queued && run.awaited(*first_call).is_some() {
                Probe::CycleFound.hit();
                let withdraw = Content::Withdraw(probe.victim.0, Box::new(describe(&probe)));
                self.post.send(&probe.victim.1, withdraw, self.flow);
            }
            return;
        }
        let is_new = run.probed != Some(probe.origin) && probe.path.iter().all(|it| it.0 != here);
        if is_new && (is_queued || run.letter.call() == Some(call)) {
            if is_queued && call > probe.victim.0 {
                probe.victim = (call, here.clone());
            }
            if self.pass_on(&here, &probe)
                && let Some(mut run) = self.mailboxes.take_run(at)
            {
                run.probed = Some(probe.origin);
                self.mailboxes.put_run(at, run);
            }
        }
    }

    /// Returns whether the instance waits for any call.
    fn pass_on(&mut self, here: &Instance, probe: &CycleProbe) -> bool {
        let Some(run) = self.mailboxes.runs.load(&here.address) else { return false };
        let mut any = false;
        for (step, wait) in &run.waits {
            if let Wait::Call(to, _) = wait {
                let mut probe = Box::new(probe.clone());
                probe.path.push((here.clone(), run.step_id(*step)));
                self.post.send(to, Content::Probe(probe), self.flow);
                any = true;
            }
        }
        any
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
