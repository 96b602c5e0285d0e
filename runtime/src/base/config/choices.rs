//! Settings that pick one of a few named values.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use standfast_replication as protocol;

use crate::base::error::{Error, excerpt, fail, suggest};

macro_rules! choices {
    ($($(#[$doc:meta])* $type:ident { $($(#[$about:meta])* $variant:ident = $name:literal,)* })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[non_exhaustive]
        pub enum $type {
            $($(#[$about])* #[serde(rename = $name)] $variant,)*
        }

        impl $type {
            /// Every choice.
            pub const ALL: &[Self] = &[$(Self::$variant,)*];
        }

        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self { $(Self::$variant => $name,)* })
            }
        }

        impl FromStr for $type {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self, Error> {
                let names = [$($name,)*];
                match &*text.to_lowercase().replace(['_', ' '], "-") {
                    $($name => Ok(Self::$variant),)*
                    _ => fail!(
                        Config,
                        "`{}` is not one of {}{}",
                        excerpt(text, 60),
                        names.join(", "),
                        suggest(text, names)
                    ),
                }
            }
        }
    )*};
}

choices! {
    /// How a task is protected against failure.
    Mode {
        /// A standby applies state deltas. Operators may be non-deterministic.
        Passive = "passive",
        /// A standby computes from mirrored inputs. Operators must be deterministic.
        Active = "active",
        /// State deltas go to a journal in the store. Operators may be non-deterministic.
        Changelog = "changelog",
        /// Upstream keeps the inputs since the last checkpoint. Operators must be deterministic.
        UpstreamBackup = "upstream-backup",
        /// Any failure takes the whole job back to the last checkpoint.
        None = "none",
    }

    /// What a checkpoint does about records that are queued between tasks.
    Alignment {
        /// It waits until they are processed.
        Aligned = "aligned",
        /// It overtakes them, and stores them.
        Unaligned = "unaligned",
        /// It waits for the alignment timeout, then overtakes.
        Auto = "auto",
    }

    /// When sinks make output visible.
    Commit {
        /// When a checkpoint holds it. Exactly once through any failure.
        Checkpoint = "checkpoint",
        /// When its task's followers hold it. Exactly once unless the job rolls back.
        Replicated = "replicated",
    }

    /// Where a new standby gets its state.
    CatchUp {
        /// The primary sends all of it.
        Primary = "primary",
        /// It loads the latest checkpoint, and the primary sends what changed since.
        Checkpoint = "checkpoint",
    }

    /// How a cluster lays replicas out over its nodes.
    Placement {
        /// Every node has about as many primaries, so that they share the work.
        Spread = "spread",
        /// One node has all primaries, and another all standbys, so that only replication crosses
        /// the network.
        Paired = "paired",
    }

    /// What becomes of a record that cannot be decoded, or that always panics.
    Poison {
        /// The job fails, with an error that names the operator and the record.
        Fail = "fail",
        /// The record goes to [`Job::dead_letters`](crate::Job::dead_letters).
        DeadLetter = "dead-letter",
    }
}

impl Mode {
    pub(crate) fn of(mode: protocol::Mode) -> Self {
        Self::ALL.iter().copied().find(|it| it.protocol() == mode).unwrap_or(Self::None)
    }

    pub(crate) fn preset(self) -> protocol::Protection {
        self.protocol().preset()
    }

    pub(crate) fn protocol(self) -> protocol::Mode {
        match self {
            Self::Passive => protocol::Mode::Passive,
            Self::Active => protocol::Mode::Active,
            Self::Changelog => protocol::Mode::Changelog,
            Self::UpstreamBackup => protocol::Mode::UpstreamBackup,
            Self::None => protocol::Mode::None,
        }
    }
}

impl Alignment {
    pub(crate) fn protocol(self) -> protocol::Alignment {
        match self {
            Self::Aligned => protocol::Alignment::Aligned,
            Self::Unaligned => protocol::Alignment::Unaligned,
            Self::Auto => protocol::Alignment::Auto,
        }
    }
}

impl Placement {
    pub(crate) fn protocol(self) -> protocol::Placement {
        match self {
            Self::Spread => protocol::Placement::Spread,
            Self::Paired => protocol::Placement::Paired,
        }
    }
}
