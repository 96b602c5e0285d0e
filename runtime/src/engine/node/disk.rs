//! The disks that nodes have for journals, and the health of this node's own.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use standfast_replication::{HostDisk, HostId, Time};

use super::context::{NodeContext, NodeEffect, Returned};
use crate::base::event::Event;
use crate::engine::store::NodeLog;

/// A sync that takes longer than this holds the job up, so the node's work goes to others.
const LONGEST_SYNC: Duration = Duration::from_secs(2);
/// How often a disk in trouble is tried again, and the application is told.
const PERIOD: Duration = Duration::from_secs(1);

pub(super) struct Disks {
    log: Option<Arc<NodeLog>>,
    /// Those of this node, and of the nodes that it has a link to.
    pub(super) known: BTreeMap<HostId, HostDisk>,
    /// A sync, and when it was first seen to be under way.
    sync: Option<(u64, Time)>,
    next_try: Time,
    /// Whether the disk for state is failing.
    pub(super) has_ailing_state: bool,
}

impl Disks {
    pub(super) fn new(log: Option<Arc<NodeLog>>, me: HostId, node: &str) -> Self {
        let known = log.iter().map(|log| (me, log.found(node))).collect();
        Self { log, known, sync: None, next_try: Time(0), has_ailing_state: false }
    }

    /// Whether this node should have no replicas.
    pub(super) fn check(&mut self, cx: &mut NodeContext) -> bool {
        let Some(log) = self.log.clone() else { return self.has_ailing_state };
        self.sync = log.sync_under_way().map(|number| {
            self.sync.filter(|(known, _)| *known == number).unwrap_or((number, cx.now))
        });
        let is_stuck = self.sync.is_some_and(|(_, since)| cx.now - since > LONGEST_SYNC);
        let trouble = match log.trouble() {
            Some(error) => error.to_string(),
            None if is_stuck => {
                format!("a sync in {} has taken over {LONGEST_SYNC:?}", log.locate())
            }
            None => return self.has_ailing_state,
        };
        if cx.now >= self.next_try {
            self.next_try = cx.now + PERIOD;
            let cure = if log.is_broken() { "; mend the disk, and restart the node" } else { "" };
            let error = format!(
                "this node's journal takes no writes, so its work goes to others: {trouble}{cure}"
            );
            cx.push(NodeEffect::Event(Event::Retrying { task: None, error }));
            if !log.is_broken() && self.sync.is_none() {
                cx.call(async move {
                    log.try_again().await;
                    Returned::Done
                });
            }
        }
        true
    }
}
