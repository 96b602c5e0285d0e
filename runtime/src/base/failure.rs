//! Failures of the world outside a job.

use std::fmt;

/// What went wrong in the outside world.
///
/// `?` turns any error into a failure that is retried, with backoff. Use [`Failure::fatal`] where
/// trying again cannot help.
#[derive(Clone, Debug)]
pub struct Failure {
    message: String,
    fatal: bool,
}

impl Failure {
    /// A failure that may pass.
    pub fn transient(message: impl fmt::Display) -> Self {
        Self { message: message.to_string(), fatal: false }
    }

    /// A failure that will not pass.
    pub fn fatal(message: impl fmt::Display) -> Self {
        Self { message: message.to_string(), fatal: true }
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
        Self { message, fatal: false }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}
