//! The settings that are the whole job's, and not one process's. `reconfigure` stores them.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Alignment, CatchUp, Commit, Config, Mode, Overrides, Poison};
use crate::base::error::{Result, fail};

macro_rules! tuning {
    (live { $($live:ident: $live_type:ty,)* } fixed { $($fixed:ident: $fixed_type:ty,)* }) => {
        /// The job's share of a [`Config`].
        #[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
        pub struct Tuning {
            $($live: $live_type,)*
            $($fixed: $fixed_type,)*
        }

        impl Config {
            pub(crate) fn tuning(&self) -> Tuning {
                Tuning { $($live: self.$live.clone(),)* $($fixed: self.$fixed.clone(),)* }
            }

            pub(crate) fn tuned(self, tuning: &Tuning) -> Self {
                Self { $($live: tuning.$live.clone(),)* $($fixed: tuning.$fixed.clone(),)* ..self }
            }

            /// Whether tasks that were made under these would do under `other`, in the same shape.
            pub(crate) fn makes_tasks_like(&self, other: &Self) -> bool {
                self.state_memory == other.state_memory $(&& self.$fixed == other.$fixed)*
            }
        }
    };
}

tuning! {
    // Tasks know these only through the job's shape and record, if at all.
    live {
        parallelism: usize,
        mode: Mode,
        standbys: usize,
        journal: Option<bool>,
        operators: BTreeMap<String, Overrides>,
        commit: Option<Commit>,
        catch_up: CatchUp,
        checkpoint_interval: Duration,
        alignment: Alignment,
        checkpoint_timeout: Duration,
        retain_checkpoints: usize,
        request_timeout: Duration,
        max_restarts: usize,
        restart_window: Duration,
        stop_timeout: Duration,
        monitor_slack: Duration,
    }
    fixed {
        min_in_sync: usize,
        alignment_timeout: Duration,
        check_values: bool,
        accept_rollback: bool,
        keep_request_keys: Duration,
        poison: Poison,
        retry_for: Option<Duration>,
        channel_bytes: usize,
        channel_time: Duration,
        outbox_bytes: usize,
    }
}

impl Config {
    /// Refuses what a process that runs under `old` cannot take up.
    pub(crate) fn check_change_from(&self, old: &Self) -> Result<()> {
        if self.in_cluster != old.in_cluster {
            fail!(Config, "a job cannot join or leave a cluster while it runs");
        }
        if (&self.store, &self.state_folder, self.fuse) != (&old.store, &old.state_folder, old.fuse)
        {
            fail!(
                Config,
                "`state.folder`, `checkpoint.store` and `fuse` cannot change while the job runs"
            );
        }
        if (&self.journal_folder, self.journal_limit) != (&old.journal_folder, old.journal_limit) {
            fail!(
                Config,
                "`journal.folder` and `journal.limit` are each process's own; to change them, restart it"
            );
        }
        if self.in_cluster && self.state_memory != old.state_memory {
            fail!(Config, "`state.memory` is each node's own; to change it, restart the node");
        }
        if self.journal != old.journal { self.check_store() } else { Ok(()) }
    }
}
