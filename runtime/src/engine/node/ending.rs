//! How a node ends: by leaving, when it is told to, or with the job that it supervises.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use standfast_replication::{HostId, Intent, Time};

use super::context::{NodeContext, NodeEffect, Returned};
use crate::base::error::{Error, ErrorKind, Result};
use crate::engine::store::{Saved, SharedStore};

/// How long a supervisor waits for the others to close their links.
const PARTING: Duration = Duration::from_secs(2);

pub(super) enum Ending {
    /// The node is at work. If it wants to leave, it gives up on handing over at this time.
    NotYet {
        leave_by: Option<Time>,
    },
    /// It has told `hosts` that the job is over. Closing first could lose that.
    Parting {
        hosts: Vec<HostId>,
        until: Time,
        outcome: Result<()>,
    },
    /// It leaves the job record in the store.
    Depositing,
    Over,
}

/// The nodes that end with the job. If that stopped only because all were leaving, one that has
/// come since starts it again, even if it has yet to say that it means to stay.
pub(super) fn companions(
    mut linked: Vec<HostId>,
    intents: &BTreeMap<HostId, Intent>,
    outcome: &Result<()>,
    me: HostId,
) -> Vec<HostId> {
    let is_deserted =
        intents[&me] == Intent::Leave && !intents.values().any(|it| *it == Intent::StopAll);
    if is_deserted && outcome.is_ok() {
        linked.retain(|host| intents.get(host) == Some(&Intent::Leave));
    }
    linked
}

impl Ending {
    pub(super) fn is_working(&self) -> bool {
        matches!(self, Self::NotYet { .. })
    }

    pub(super) fn deadline(&self) -> Option<Time> {
        match self {
            Self::NotYet { leave_by } => *leave_by,
            Self::Parting { until, .. } => Some(*until),
            Self::Depositing | Self::Over => None,
        }
    }

    pub(super) fn end(&mut self, outcome: Result<()>, cx: &mut NodeContext) {
        if !matches!(std::mem::replace(self, Self::Over), Self::Over) {
            cx.push(NodeEffect::Done(outcome));
        }
    }

    pub(super) fn leave(&mut self, by: Time) {
        if let Self::NotYet { leave_by } = self {
            leave_by.get_or_insert(by);
        }
    }

    /// Ends a leaving node that `is_free`, or that has tried for `limit`.
    pub(super) fn check_leave(&mut self, is_free: bool, limit: Duration, cx: &mut NodeContext) {
        match *self {
            Self::NotYet { leave_by: Some(_) } if is_free => self.end(Ok(()), cx),
            Self::NotYet { leave_by: Some(by) } if cx.now >= by => {
                let message = format!(
                    "this node could not hand over its tasks, or stop the job, within {limit:?}"
                );
                self.end(Err(Error::new(ErrorKind::Timeout, message)), cx);
            }
            _ => {}
        }
    }

    pub(super) fn part(&mut self, hosts: Vec<HostId>, outcome: Result<()>, now: Time) {
        *self = Self::Parting { hosts, until: now + PARTING, outcome };
    }

    /// The link to `host` has closed.
    pub(super) fn lose(&mut self, host: HostId) {
        if let Self::Parting { hosts, .. } = self {
            hosts.retain(|&other| other != host);
        }
    }

    pub(super) fn poll(&mut self, store: &Arc<SharedStore>, cx: &mut NodeContext) {
        let Self::Parting { hosts, until, outcome } = self else { return };
        if !hosts.is_empty() && cx.now < *until {
            return;
        }
        if let Err(error) = outcome.clone() {
            return self.end(Err(error), cx);
        }
        *self = Self::Depositing;
        let store = store.clone();
        cx.call(async move {
            if let Err(error) = Saved::deposit(&*store).await {
                tracing::warn!(%error, "the job record stays in etcd alone");
            }
            Returned::Deposited
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_newcomer_that_is_not_yet_heard_does_not_end_with_a_job_that_all_have_left() {
        let [me, leaving, newcomer] = [1, 2, 3].map(HostId);
        let ending = |intent| {
            let intents = BTreeMap::from([(me, Intent::Leave), (leaving, intent)]);
            companions(vec![leaving, newcomer], &intents, &Ok(()), me)
        };
        assert_eq!(ending(Intent::Leave), [leaving]);
        assert_eq!(ending(Intent::StopAll), [leaving, newcomer]);
    }
}
