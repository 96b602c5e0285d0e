//! What must hold at every moment of a run, whatever the job.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use standfast::TaskName;
use standfast::internal::{Envelope, Message};
use standfast_replication::{Fence, Generation, JobRecord, ReplicaId, TaskId};

use super::disk::SimDisk;

/// A sender, and the number that its receiver gives the channel.
type Channel = (Generation, TaskId, TaskId, usize);

#[derive(Default)]
pub(super) struct Invariants {
    /// The digest of the element that was sent at each position.
    sent: BTreeMap<Channel, BTreeMap<u64, u64>>,
    primaries: BTreeMap<(TaskId, Fence), ReplicaId>,
    last: JobRecord,
}

impl Invariants {
    /// Whatever anyone has been sent, a successor must reproduce at the same position.
    pub(super) fn check_message(
        &mut self,
        envelope: &Envelope<Message>,
        to: TaskId,
        name: impl Fn() -> TaskName,
    ) -> Result<(), String> {
        let Message::Data { channel, run: Some((at, chunk)), .. } = &envelope.body else {
            return Ok(());
        };
        let digests = chunk.audit().map_err(|error| {
            format!(
                "operator `{}` emits a record that does not survive encoding: {error}",
                name().operator()
            )
        })?;
        let sent =
            self.sent.entry((envelope.fence.generation, envelope.task, to, *channel)).or_default();
        for (position, digest) in (at.0..).zip(digests) {
            if *sent.entry(position).or_insert(digest) != digest {
                return Err(format!(
                    "{} sent two different elements at position {position}",
                    name()
                ));
            }
        }
        Ok(())
    }

    pub(super) fn check_record(
        &mut self,
        record: &JobRecord,
        disk: &SimDisk,
    ) -> Result<(), String> {
        let latest = |record: &JobRecord| record.latest().map(|latest| latest.id);
        if latest(record) < latest(&self.last) || record.generation < self.last.generation {
            return Err("the latest checkpoint, or the generation, went back".to_owned());
        }
        if let Some(id) =
            latest(record).filter(|id| !disk.is_durable(&format!("checkpoints/{:010}", id.0)))
        {
            return Err(format!("checkpoint {id} is named, but its manifest is not synced"));
        }
        for (index, task) in record.tasks.iter().enumerate() {
            // While followers are swapped, a new one may be beside an old one.
            let is_leaving = |seat: &_| task.swaps_followers() && task.in_sync.contains(seat);
            let mut hosts: Vec<_> = task
                .seats()
                .filter(|seat| !is_leaving(seat))
                .map(|seat| (seat.host, seat.replica))
                .collect();
            hosts.sort();
            hosts.dedup();
            if hosts.windows(2).any(|pair| pair[0].0 == pair[1].0) {
                return Err(format!("two replicas of task {index} share a host"));
            }
            match self.primaries.entry((TaskId(index), record.fence(TaskId(index)))) {
                Entry::Occupied(known) if *known.get() != task.primary.replica => {
                    return Err(format!("task {index} has had two primaries in one epoch"));
                }
                entry => entry.or_insert(task.primary.replica),
            };
        }
        self.last = record.clone();
        Ok(())
    }
}
