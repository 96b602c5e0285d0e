//! Where a task's journal is, when that is on the disks of hosts.
//!
//! The job record lists the *copies* of each such journal. Every listed copy holds all that the task has
//! released since its last checkpoint. So a task releases nothing while a listed copy has no replica to
//! write it, and a copy is struck off only when enough others are written.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{EntryIndex, Fence, ReplicaId};

/// Where a generation keeps the journals of its tasks that have standbys.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum JournalPlace {
    /// In the store.
    #[default]
    Store,
    /// On the one disk that all hosts share. Only primaries write.
    OneDisk,
    /// On each host's own disk. Every replica writes.
    HostDisks,
}

/// What a host found on its disk when it started.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct HostDisk {
    /// The name of its node.
    pub node: String,
    /// The job that the streams are of.
    pub job: u64,
    /// For each stream, the primary that it last followed, and its last entry.
    pub streams: BTreeMap<ReplicaId, (Fence, EntryIndex)>,
}
