//! Failures of the world outside a job.

use std::collections::BTreeMap;
use std::fmt;

use super::error::excerpt;

/// What went wrong in the outside world.
///
/// `?` turns any error into a failure that is retried, with backoff. Use [`Failure::fatal`] where
/// trying again cannot help.
#[derive(Clone, Debug)]
pub struct Failure {
    message: String,
    fatal: bool,
    /// The records that a destination refuses, by their index, each with the cause.
    refusals: BTreeMap<usize, String>,
}

impl Failure {
    /// A failure that may pass.
    pub fn transient(message: impl fmt::Display) -> Self {
        Self { message: message.to_string(), fatal: false, refusals: BTreeMap::new() }
    }

    /// A failure that will not pass.
    pub fn fatal(message: impl fmt::Display) -> Self {
        Self { fatal: true, ..Self::transient(message) }
    }

    /// From a sink: the destination works, but will never take these records. Each is given by its
    /// index among those of the call, with the cause. The call must have had no effect.
    ///
    /// The policy for poison decides what becomes of them, and the call is repeated without them.
    /// See [`Sink::write`](crate::Sink::write) and [`Sink::withdraw`](crate::Sink::withdraw).
    /// Anywhere else, this is a fatal failure.
    pub fn refused<C: fmt::Display>(records: impl IntoIterator<Item = (usize, C)>) -> Self {
        let refusal = |(index, cause): (usize, C)| (index, excerpt(&cause.to_string(), 1000));
        let refusals: BTreeMap<_, _> = records.into_iter().map(refusal).collect();
        let first = refusals.values().next().map_or("for no reason given", String::as_str);
        Self { message: format!("a record is refused: {first}"), fatal: true, refusals }
    }

    pub(crate) fn refusals(&self) -> &BTreeMap<usize, String> {
        &self.refusals
    }

    /// Whether trying again cannot help.
    pub fn is_fatal(&self) -> bool {
        self.fatal
    }

    /// Puts `context`, such as a file's name, in front of the message.
    #[must_use]
    pub fn context(self, context: impl fmt::Display) -> Self {
        Self { message: format!("{context}: {}", self.message), ..self }
    }
}

impl<E: Into<Box<dyn std::error::Error + Send + Sync>>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::with_causes(&*error.into())
    }
}

impl Failure {
    pub(crate) fn with_causes(error: &dyn std::error::Error) -> Self {
        let causes = std::iter::successors(error.source(), |cause| cause.source());
        let mut message = error.to_string();
        for cause in causes.take(8).map(ToString::to_string) {
            if !message.contains(&cause) {
                message = format!("{message}: {cause}");
            }
        }
        Self::transient(message)
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}
