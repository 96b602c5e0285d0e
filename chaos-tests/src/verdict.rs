//! What a suite comes to.

use std::fmt;
use std::str::FromStr;

use serde::Serialize;

use crate::Scenario;

/// What a suite that passed went through.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Summary {
    /// How many runs there were.
    pub seeds: u64,
    /// How many faults struck.
    pub faults: u64,
    /// How often a task got a new primary.
    pub failovers: u64,
    /// How often a job went back to a checkpoint.
    pub rollbacks: u64,
    /// How often a running job came to other settings, or another program.
    pub changes: u64,
    /// How many answers clients got.
    pub answers: u64,
    /// Runs that rightly ended in an error: a task lost all its replicas, and a rollback could have
    /// taken back output or answers.
    pub refused: u64,
    /// A hash of all that happened in the simulator. Within one release, the same seeds give the
    /// same hash.
    pub trace_hash: u64,
}

impl Summary {
    pub(crate) fn add(&mut self, run: Self) {
        self.seeds += run.seeds;
        self.faults += run.faults;
        self.failovers += run.failovers;
        self.rollbacks += run.rollbacks;
        self.changes += run.changes;
        self.answers += run.answers;
        self.refused += run.refused;
        self.note(run.trace_hash);
    }

    pub(crate) fn note(&mut self, word: u64) {
        self.trace_hash =
            (self.trace_hash.rotate_left(17) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    }
}

/// A promise that was broken. It prints with a timeline, and a way to repeat it.
#[derive(Clone)]
pub struct Violation(pub(crate) Box<Details>);

#[derive(Clone, Default)]
pub(crate) struct Details {
    pub(crate) message: String,
    pub(crate) scenario: Option<Scenario>,
    pub(crate) timeline: Vec<String>,
    /// How to see it again.
    pub(crate) repeat: String,
}

impl Violation {
    pub(crate) fn new(message: impl fmt::Display) -> Self {
        Self(Box::new(Details { message: message.to_string(), ..Details::default() }))
    }

    /// What went wrong.
    pub fn message(&self) -> &str {
        &self.0.message
    }

    /// The run that shows it, with as few faults as the search could find.
    pub fn scenario(&self) -> Option<&Scenario> {
        self.0.scenario.as_ref()
    }
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 60;
        let Details { message, scenario, timeline, repeat } = &*self.0;
        f.write_str(message)?;
        if !timeline.is_empty() {
            f.write_str("\n\ntimeline:")?;
        }
        for (index, line) in timeline.iter().enumerate() {
            match index < SHOWN || index + SHOWN >= timeline.len() {
                true => write!(f, "\n  {line}")?,
                false if index == SHOWN => f.write_str("\n  ...")?,
                false => {}
            }
        }
        match scenario {
            Some(scenario) => {
                write!(f, "\n\nas a scenario file:\n{scenario}\nto repeat it: {repeat}")
            }
            None => Ok(()),
        }
    }
}

// A failing test prints this form.
impl fmt::Debug for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Violation {}

impl From<standfast::Error> for Violation {
    fn from(error: standfast::Error) -> Self {
        Self::new(error)
    }
}

impl FromStr for Scenario {
    type Err = Violation;

    fn from_str(text: &str) -> Result<Self, Violation> {
        const LARGEST_BYTES: usize = 1 << 20;
        if text.len() > LARGEST_BYTES {
            return Err(Violation::new("a scenario may have at most 1 MiB"));
        }
        let scenario: Self =
            toml::from_str(text.trim_start_matches('\u{feff}')).map_err(Violation::new)?;
        let timeout = scenario.cluster.and_then(|cluster| cluster.failure_timeout);
        if scenario.cluster.is_some_and(|cluster| !(1..=1000).contains(&cluster.nodes)) {
            return Err(Violation::new("`cluster.nodes` must be from 1 to 1000"));
        }
        if timeout.is_some_and(|timeout| !(20..=600_000).contains(&timeout.as_millis())) {
            return Err(Violation::new("`cluster.failure_timeout` must be from 20ms to 10min"));
        }
        Ok(scenario)
    }
}
