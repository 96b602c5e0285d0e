//! Bugs that can be switched on, to prove that the simulator catches them.
//!
//! Without the feature `planted-bugs`, [`Bug::is_planted`] is a constant and the bugs compile away.

/// One broken rule of the protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names are the descriptions")]
pub enum Bug {
    NoDeduplication,
    AcknowledgeOnReceipt,
    ReleaseBeforeCommit,
    AcceptOldEpoch,
    UnsealedJournal,
    ListBeforeWaiting,
    DropCommittedTail,
    MissDeletedKey,
    OmitStoredElements,
    NoWithheldAcknowledgement,
    CheckpointDuringReplay,
    NameCheckpointBeforeSync,
    CommitSinkEarly,
    NeverRepeatCredit,
    TakeOverTheDead,
    NoRepeatOnNewLink,
    DeadNotRepeated,
    LeaveWithoutHandover,
    JournalBeforeStandby,
    StaleRead,
    LostAnswer,
    DoubledRetry,
    DoubledResend,
    ReadUncheckpointedOutput,
    EvictPastCapture,
    DeletedRowReturns,
    CopyStaleRecord,
    LoseSpilledTimers,
    LoseSpilledItems,
    DropDeletionEarly,
    IgnoreFailedRead,
    DropFilesEarly,
    ShareUnflushedRuns,
    AcknowledgeWhileShifting,
    ShiftBeforeCheckpoint,
    ShiftBeforeJoin,
    SkipLastIncrement,
    InheritOthersKeys,
    ForgetWantedSettings,
    AnswerBeforeSync,
    AnswerFromOneDisk,
    EmptyDiskVouches,
    TrustOldDisk,
    DamageTakenForTornTail,
    LostMessage,
    DoubledMessage,
    ReorderedMessages,
    RepeatedStep,
    EffectBeforeCommit,
    HalfCommit,
    ReadOfLentRow,
    RowReturnedTwice,
}

#[cfg(not(feature = "planted-bugs"))]
impl Bug {
    /// Never, in this build.
    #[inline(always)]
    pub const fn is_planted(self) -> bool {
        false
    }
}

#[cfg(feature = "planted-bugs")]
thread_local! {
    static PLANTED: std::cell::Cell<Option<Bug>> = const { std::cell::Cell::new(None) };
}

#[cfg(feature = "planted-bugs")]
impl Bug {
    /// Every bug, with its name on the command line.
    pub const ALL: [(Self, &'static str); 52] = [
        (Self::NoDeduplication, "no-deduplication"),
        (Self::AcknowledgeOnReceipt, "acknowledge-on-receipt"),
        (Self::ReleaseBeforeCommit, "release-before-commit"),
        (Self::AcceptOldEpoch, "accept-old-epoch"),
        (Self::UnsealedJournal, "unsealed-journal"),
        (Self::ListBeforeWaiting, "list-before-waiting"),
        (Self::DropCommittedTail, "drop-committed-tail"),
        (Self::MissDeletedKey, "miss-deleted-key"),
        (Self::OmitStoredElements, "omit-stored-elements"),
        (Self::NoWithheldAcknowledgement, "no-withheld-acknowledgement"),
        (Self::CheckpointDuringReplay, "checkpoint-during-replay"),
        (Self::NameCheckpointBeforeSync, "name-checkpoint-before-sync"),
        (Self::CommitSinkEarly, "commit-sink-early"),
        (Self::NeverRepeatCredit, "never-repeat-credit"),
        (Self::TakeOverTheDead, "take-over-the-dead"),
        (Self::NoRepeatOnNewLink, "no-repeat-on-new-link"),
        (Self::DeadNotRepeated, "dead-not-repeated"),
        (Self::LeaveWithoutHandover, "leave-without-handover"),
        (Self::JournalBeforeStandby, "journal-before-standby"),
        (Self::StaleRead, "stale-read"),
        (Self::LostAnswer, "lost-answer"),
        (Self::DoubledRetry, "doubled-retry"),
        (Self::DoubledResend, "doubled-resend"),
        (Self::ReadUncheckpointedOutput, "read-uncheckpointed-output"),
        (Self::EvictPastCapture, "evict-past-capture"),
        (Self::DeletedRowReturns, "deleted-row-returns"),
        (Self::CopyStaleRecord, "copy-stale-record"),
        (Self::LoseSpilledTimers, "lose-spilled-timers"),
        (Self::LoseSpilledItems, "lose-spilled-items"),
        (Self::DropDeletionEarly, "drop-deletion-early"),
        (Self::IgnoreFailedRead, "ignore-failed-read"),
        (Self::DropFilesEarly, "drop-files-early"),
        (Self::ShareUnflushedRuns, "share-unflushed-runs"),
        (Self::AcknowledgeWhileShifting, "acknowledge-while-shifting"),
        (Self::ShiftBeforeCheckpoint, "shift-before-checkpoint"),
        (Self::ShiftBeforeJoin, "shift-before-join"),
        (Self::SkipLastIncrement, "skip-last-increment"),
        (Self::InheritOthersKeys, "inherit-others-keys"),
        (Self::ForgetWantedSettings, "forget-wanted-settings"),
        (Self::AnswerBeforeSync, "answer-before-sync"),
        (Self::AnswerFromOneDisk, "answer-from-one-disk"),
        (Self::EmptyDiskVouches, "empty-disk-vouches"),
        (Self::TrustOldDisk, "trust-old-disk"),
        (Self::DamageTakenForTornTail, "damage-taken-for-torn-tail"),
        (Self::LostMessage, "lost-message"),
        (Self::DoubledMessage, "doubled-message"),
        (Self::ReorderedMessages, "reordered-messages"),
        (Self::RepeatedStep, "repeated-step"),
        (Self::EffectBeforeCommit, "effect-before-commit"),
        (Self::HalfCommit, "half-commit"),
        (Self::ReadOfLentRow, "read-of-lent-row"),
        (Self::RowReturnedTwice, "row-returned-twice"),
    ];

    /// Switches one bug on for this thread, or all of them off.
    pub fn plant(bug: Option<Self>) {
        PLANTED.set(bug);
    }

    /// Whether this bug is on for this thread.
    pub fn is_planted(self) -> bool {
        PLANTED.get() == Some(self)
    }
}
