//! What becomes of the records that a task gives up on.

use crate::base::config::Poison;
use crate::base::error::{Error, ErrorKind, Result, excerpt};
use crate::base::event::DeadLetter;
use crate::base::time::Timestamp;
use crate::dataflow::flow::{Flow, Next, StepCommand};
use crate::dataflow::graph::Plan;
use crate::dataflow::shape::Role;

pub(crate) struct DeadLetters {
    outlet: Next<DeadLetter>,
    /// The logic has given up on these, and the policy has yet to decide.
    rejected: Vec<DeadLetter>,
    /// These were set aside, and the application has not been told.
    untold: Vec<DeadLetter>,
}

impl DeadLetters {
    pub(super) fn new(outlet: Next<DeadLetter>) -> Self {
        Self { outlet, rejected: Vec::new(), untold: Vec::new() }
    }

    /// The outlet, for marks, and the list that the logic adds to.
    pub(super) fn lend(&mut self) -> (&mut Next<DeadLetter>, &mut Vec<DeadLetter>) {
        (&mut self.outlet, &mut self.rejected)
    }

    pub(super) fn apply(&mut self, command: &mut StepCommand<'_>) {
        self.outlet.apply(command);
    }

    pub(super) fn take_rejected(&mut self) -> Vec<DeadLetter> {
        std::mem::take(&mut self.rejected)
    }

    pub(super) fn set_aside(&mut self, letter: DeadLetter, time: Timestamp, flow: &mut Flow) {
        self.untold.push(letter.clone());
        self.outlet.emit(letter, time, flow);
    }

    pub(crate) fn take_untold(&mut self) -> Vec<DeadLetter> {
        std::mem::take(&mut self.untold)
    }
}

/// Fails, unless the settings say to set such a record aside.
pub(super) fn check_policy(
    letter: &DeadLetter,
    kind: ErrorKind,
    plan: &Plan,
    role: Role,
) -> Result<()> {
    if plan.config.poison != Poison::Fail {
        return Ok(());
    }
    let DeadLetter { position, record, cause, .. } = letter;
    // A sink may have stored the record, and then nothing else gets the job past it.
    let has_cure = plan.graph.letters.is_some() || role == Role::Sink;
    let hint = if has_cure { " (to set it aside, set `failure.poison`)" } else { "" };
    let shown = if record.is_empty() { "" } else { "; the record is " };
    let message = format!("{position}: {cause}{shown}{}{hint}", excerpt(record, 200));
    Err(Error::new(kind, message))
}
