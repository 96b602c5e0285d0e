//! How a task is protected: what its entries hold, and who holds them. The modes are presets of that.

use serde::{Deserialize, Serialize};

/// What an entry holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum EntryForm {
    /// Nothing, as nobody would hold it.
    #[default]
    Nothing,
    /// The changed rows, positions and output.
    Delta,
    /// The primary's decisions, and the input that they were about.
    Mirrored,
    /// As `Mirrored`, and a delta beside that for the journal, which a later program may have to read.
    MirroredAndDelta,
    /// The decisions alone. A successor starts from the last checkpoint, and has its input sent
    /// again. So input is acknowledged, and the log is trimmed, only up to that checkpoint.
    Decisions,
}

impl EntryForm {
    /// Whether a successor computes again, where others apply deltas.
    pub fn has_decisions(self) -> bool {
        self.is_mirrored() || self == Self::Decisions
    }

    /// Whether it holds the input.
    pub fn is_mirrored(self) -> bool {
        matches!(self, Self::Mirrored | Self::MirroredAndDelta)
    }

    /// Whether it holds every changed row.
    pub fn has_delta(self) -> bool {
        matches!(self, Self::Delta | Self::MirroredAndDelta)
    }
}

/// What the replicas that follow a primary keep.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FollowerKind {
    /// The task's state.
    Standby,
    /// Only the entries.
    Keeper,
}

/// All that the protocol knows of a mode.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Protection {
    /// What an entry holds.
    pub entries: EntryForm,
    /// Which replicas hold the entries, if any do.
    pub followers: Option<FollowerKind>,
    /// Whether a journal holds them.
    pub journal: bool,
}

impl Protection {
    /// Whether other replicas follow the primary.
    pub fn has_followers(self) -> bool {
        self.followers.is_some()
    }

    /// Whether the followers are keepers.
    pub fn has_keepers(self) -> bool {
        self.followers == Some(FollowerKind::Keeper)
    }

    /// Whether a lost primary can be replaced without a rollback.
    pub fn can_fail_over(self) -> bool {
        self.has_followers() || self.journal
    }

    /// Whether a successor needs upstream to send its input again.
    pub fn needs_input_resent(self) -> bool {
        self.entries == EntryForm::Decisions
    }
}

/// The name of a [`Protection`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Mode {
    /// A standby applies state deltas.
    #[default]
    Passive,
    /// A standby computes from mirrored inputs.
    Active,
    /// A journal in the store holds state deltas.
    Changelog,
    /// A keeper holds decisions, and upstream holds the inputs.
    UpstreamBackup,
    /// A failure rolls the job back.
    None,
}

impl Mode {
    /// The protection that the name stands for.
    pub fn preset(self) -> Protection {
        let (entries, followers, journal) = match self {
            Self::Passive => (EntryForm::Delta, Some(FollowerKind::Standby), false),
            Self::Active => (EntryForm::Mirrored, Some(FollowerKind::Standby), false),
            Self::Changelog => (EntryForm::Delta, None, true),
            Self::UpstreamBackup => (EntryForm::Decisions, Some(FollowerKind::Keeper), false),
            Self::None => (EntryForm::Nothing, None, false),
        };
        Protection { entries, followers, journal }
    }
}

/// What a task asks of the supervisor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TaskSpec {
    /// How it is protected.
    pub mode: Mode,
    /// How many replicas should follow its primary.
    pub followers: usize,
    /// Whether it has a journal beside those.
    #[serde(default)]
    pub journal: bool,
}

impl TaskSpec {
    /// The mode's preset, with the journal that is asked for beside it.
    pub fn protection(self) -> Protection {
        let preset = self.mode.preset();
        let entries = match preset.entries {
            EntryForm::Mirrored if self.journal => EntryForm::MirroredAndDelta,
            entries => entries,
        };
        Protection { entries, journal: preset.journal || self.journal, ..preset }
    }

    /// Whether its journal goes to the disks of its replicas, where those have any.
    pub fn suits_disks(self) -> bool {
        self.journal && self.protection().followers == Some(FollowerKind::Standby)
    }

    /// Whether it needs followers of a kind that `old` does not have.
    pub fn has_other_followers_than(self, old: Self) -> bool {
        let kind = self.protection().followers;
        kind.is_some() && kind != old.protection().followers
    }

    /// Whether it has a journal or keepers that `old` lacks. Those only go on from a checkpoint.
    pub fn needs_checkpoint_after(self, old: Self) -> bool {
        let (new, old) = (self.protection(), old.protection());
        (new.journal && !old.journal) || (new.has_keepers() && !old.has_keepers())
    }
}
