//! Counters on rare paths, so that a soak can prove that it reached them.

use std::cell::Cell;

macro_rules! probes {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        /// A rare path.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Probe {
            $($(#[$doc])* $name,)*
        }

        impl Probe {
            /// Every probe.
            pub const ALL: &[Self] = &[$(Self::$name,)*];
        }
    };
}

probes! {
    /// A receiver dropped elements that it already had.
    DuplicateDropped,
    /// A message from a deposed primary was turned away.
    OldEpochRejected,
    /// A follower gave up entries that the new primary does not have.
    TailReplaced,
    /// A new primary began with entries that were not known to be committed.
    EntriesInherited,
    /// A follower finished joining.
    FollowerListed,
    /// A primary was lost while a follower was joining it.
    JoinInterrupted,
    /// A standby began from a checkpoint instead of a full copy.
    JoinedFromCheckpoint,
    /// A primary was moved to a better node, or off a leaving one.
    PrimaryMoved,
    /// A keeper replayed decisions over resent input.
    DecisionsReplayed,
    /// A new primary applied entries from a journal.
    JournalReplayed,
    /// A promoted standby took its journal over.
    JournalTakenOver,
    /// One sync served the journals of several tasks.
    SyncShared,
    /// A request was answered from what had been kept of it.
    AnswerRepeated,
    /// A primary without followers asked the registry whether it still was one.
    FenceLookedUp,
    /// A deposed primary found its journal sealed.
    JournalFenced,
    /// An acknowledgement waited for a barrier.
    AcknowledgementWithheld,
    /// A checkpoint held elements of a channel.
    ElementsStored,
    /// Alignment ran out of time, and the cut was unaligned.
    AlignmentTimedOut,
    /// A failover ended a checkpoint under way.
    CheckpointAbortedByFailover,
    /// A replica was lost while a checkpoint was being named.
    LossWhileNaming,
    /// A task asked for a checkpoint to free its budget.
    CheckpointAskedFor,
    /// A row was copied because it changed before its capture.
    CopiedOnWrite,
    /// Stored elements were routed to new owners.
    ElementsRerouted,
    /// A token from an earlier generation was committed.
    RestoredTokenCommitted,
    /// A `flat_map` carried on in the middle of a record, on another replica.
    ExpansionResumed,
    /// A sink withdrew a record from a token.
    RecordWithdrawn,
    /// A stopped job ran again, for a sink to do that.
    Reopened,
    /// A guarded panic was undone.
    PoisonUndone,
    /// A new supervisor took over a running job.
    SupervisorTookOver,
    /// A task's followers gave way to those of another kind.
    FollowersSwapped,
    /// A running task was given a journal.
    JournalBegun,
    /// A task of a new generation had loaded most of its rows beforehand.
    WarmStart,
    /// Such a task took rows on disk from an earlier one, and left them where they were.
    RunsShared,
    /// A generation began on the nodes of a newer program, with older ones still there.
    Upgraded,
    /// A row came back from the disk.
    RowFetched,
    /// Some timers did.
    TimersFetched,
    /// Some of a key's items did, and others stayed.
    OwnerLoadedInPart,
    /// Runs of rows on disk were merged.
    RunsMerged,
    /// A generation's first checkpoint built on the files of an earlier one.
    FilesInherited,
    /// A replica gave up, as its disk had failed.
    DiskFailed,
    /// Increments alone made a task's older files needless.
    ChainRenewed,
    /// A task without a replica went on from a node's disk.
    ResumedFromDisk,
    /// A node's log was found damaged.
    LogDamaged,
    /// A segment of a node's log was used again.
    SegmentReused,
    /// A handler was run again from its start, on the outcomes in its log.
    HandlerReplayed,
    /// Calls were found to wait for each other.
    CycleFound,
    /// The sequencer committed a transaction.
    Sequenced,
    /// An instance was lent to a transaction while another had it.
    LoanShared,
    /// A transaction gave its instances back, as it had to wait for a handler.
    SteppedAside,
    /// A read waited for a transaction to return an instance.
    ReadAwaitedReturn,
    /// An actor's task took in no new work, as the job had too much mail.
    MailOverBudget,
    /// A standby served a request as its primary had.
    RequestMirrored,
}

thread_local! {
    static HITS: [Cell<u64>; Probe::ALL.len()] = const { [const { Cell::new(0) }; _] };
}

impl Probe {
    /// Counts one pass along this path, on this thread.
    #[cold]
    pub fn hit(self) {
        HITS.with(|hits| hits[self as usize].update(|count| count + 1));
    }

    /// This thread's count since the last call.
    pub fn take(self) -> u64 {
        HITS.with(|hits| hits[self as usize].take())
    }
}
