//! When a decision may be acted on.
//!
//! A change that must outlive this supervisor is saved before it is published, and holds back all
//! later changes until then. Within one process, epochs die with their replicas, so a failover
//! does not wait for the disk unless a journal will remember it.

use std::sync::Arc;

use super::{Action, Supervisor};
use crate::{JobRecord, Time};

#[derive(Debug)]
struct Saving {
    record: Arc<JobRecord>,
    holds_back: bool,
    names_checkpoint: bool,
}

#[derive(Debug, Default)]
pub(super) struct Publishing {
    unpublished: bool,
    unsaved: bool,
    saving: Option<Saving>,
}

impl Publishing {
    pub(super) fn is_idle(&self) -> bool {
        !self.unpublished && !self.unsaved && self.saving.is_none()
    }
}

impl Supervisor {
    /// The record of the last [`Action::Save`] is in the store.
    pub fn saved(&mut self, now: Time) {
        let Some(saving) = self.publishing.saving.take() else { return };
        if saving.holds_back {
            self.actions.push(Action::Publish(saving.record));
        }
        if saving.names_checkpoint {
            self.named(now);
            self.publishing.unpublished |= !saving.holds_back;
        }
    }

    /// Whether the replicas have been sent every decision.
    pub fn is_published(&self) -> bool {
        !self.publishing.unpublished && !self.is_held_back()
    }

    pub(super) fn change(&mut self) {
        let has_journal = self.record.tasks.iter().any(|task| task.protection().journal);
        self.arranged = false;
        self.publishing.unpublished = true;
        self.publishing.unsaved |= self.policy.shared || has_journal;
    }

    pub(super) fn change_durably(&mut self) {
        self.change();
        self.publishing.unsaved = true;
    }

    pub(super) fn publish(&mut self) {
        let naming = self.checkpoints.naming.as_ref();
        if self.publishing.saving.is_none() && (self.publishing.unsaved || naming.is_some()) {
            self.record.revision += 1;
            let mut record = self.record.clone();
            if let Some(naming) = naming {
                naming.apply(&mut record);
            }
            let record = Arc::new(record);
            let holds_back = std::mem::take(&mut self.publishing.unsaved);
            self.publishing.unpublished &= !holds_back;
            self.actions.push(Action::Save(record.clone()));
            self.publishing.saving =
                Some(Saving { record, holds_back, names_checkpoint: naming.is_some() });
        }
        if !self.is_held_back() && std::mem::take(&mut self.publishing.unpublished) {
            self.record.revision += 1;
            self.actions.push(Action::Publish(Arc::new(self.record.clone())));
        }
    }

    fn is_held_back(&self) -> bool {
        let saving = self.publishing.saving.as_ref();
        self.publishing.unsaved || saving.is_some_and(|saving| saving.holds_back)
    }
}
