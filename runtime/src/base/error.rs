//! Errors, and whose fault they are.

use std::any::Any;
use std::fmt;

use serde::{Deserialize, Serialize};
use standfast_replication::BrokenInvariant;

/// A result whose error is, by default, [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Where to look for the cause of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The job's graph cannot run.
    Graph,
    /// A setting is unknown or has a bad value.
    Config,
    /// An operator panicked, hung, or broke the rules of its mode.
    Operator,
    /// A source, a sink or an effect failed for good.
    Connector,
    /// The store cannot be read or written. Trying again may help.
    Store,
    /// A stored file is damaged or missing.
    Corrupt,
    /// A value cannot be encoded, or does not decode as its type.
    Encoding,
    /// What is stored does not belong with this job, or going on could repeat output.
    Incompatible,
    /// A request cannot be met as asked.
    Request,
    /// The job has stopped.
    Stopped,
    /// A deadline passed. If it was a request's, that may or may not have had its effect.
    Timeout,
    /// The operating system refused a resource, such as a thread, or this library has a bug.
    System,
    /// A request key was used before, with another message.
    Conflict,
    /// A queue is full. The request had no effect.
    Busy,
    /// An actor's handler was cancelled from outside.
    Cancelled,
    /// A call between actors was withdrawn, as it would have waited for ever. It had no effect.
    Deadlock,
}

/// Why a job did not start, or did not go on, or refused a request.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Error {
    kind: ErrorKind,
    operator: Option<String>,
    message: String,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self { kind, operator: None, message: message.to_string() }
    }

    pub(crate) fn stopped() -> Self {
        Self::new(ErrorKind::Stopped, "the job has stopped")
    }

    /// Names the operator, unless one is named already.
    pub(crate) fn in_operator(mut self, name: &str) -> Self {
        self.operator.get_or_insert_with(|| name.to_owned());
        self
    }

    /// Puts `context` in front of the message.
    pub(crate) fn within(mut self, context: impl fmt::Display) -> Self {
        self.message = format!("{context}: {}", self.message);
        self
    }

    /// Where to look for the cause.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The operator, source or sink concerned, if there is one.
    pub fn operator(&self) -> Option<&str> {
        self.operator.as_deref()
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.operator {
            Some(name) => write!(f, "operator `{name}`: {}", self.message),
            None => f.write_str(&self.message),
        }
    }
}

// `main` and `unwrap` print this form, so it has to read well too.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self} ({:?})", self.kind)
    }
}

impl std::error::Error for Error {}

/// Returns an [`Error`] of the given kind, with a formatted message.
macro_rules! fail {
    ($kind:ident, $($message:tt)*) => {
        return Err($crate::Error::new($crate::ErrorKind::$kind, format!($($message)*)))
    };
}
pub(crate) use fail;

/// Why contained code did not return.
#[derive(Debug)]
pub(crate) enum Caught {
    /// A panic, with its message. It counts as the user's.
    Panic(String),
    /// One of our invariants does not hold. No failover or dead letter may hide that.
    Bug(BrokenInvariant),
}

impl Caught {
    fn of(payload: Box<dyn Any + Send>) -> Self {
        if let Some(broken) = payload.downcast_ref::<BrokenInvariant>() {
            return Self::Bug(broken.clone());
        }
        let text = payload.downcast_ref::<String>().map(String::as_str);
        let text = text.or_else(|| payload.downcast_ref::<&str>().copied());
        Self::Panic(text.unwrap_or("a panic without a message").to_owned())
    }

    /// The message of a panic, or the error that a bug ends the job with.
    pub(crate) fn users(self) -> Result<String> {
        match self {
            Self::Panic(message) => Ok(message),
            bug => Err(bug.into()),
        }
    }
}

impl fmt::Display for Caught {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Panic(message) => f.write_str(message),
            Self::Bug(broken) => broken.fmt(f),
        }
    }
}

impl From<Caught> for Error {
    fn from(caught: Caught) -> Self {
        Self::new(ErrorKind::System, caught)
    }
}

/// Runs code that may panic.
pub(crate) fn contain<R>(run: impl FnOnce() -> R) -> Result<R, Caught> {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(run)).map_err(Caught::of)
}

/// Awaits code that may panic.
pub(crate) async fn contain_async<F: Future>(future: F) -> Result<F::Output, Caught> {
    let caught = futures::FutureExt::catch_unwind(std::panic::AssertUnwindSafe(future));
    caught.await.map_err(Caught::of)
}

/// "; did you mean `x`?", for the choice that is nearest to `found`.
pub(crate) fn suggest<S: AsRef<str>>(found: &str, choices: impl IntoIterator<Item = S>) -> String {
    let found = excerpt(found, 100).to_lowercase();
    let likeness = |choice: &S| {
        strsim::normalized_damerau_levenshtein(&found, &choice.as_ref().to_lowercase())
    };
    let nearest = choices.into_iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
    nearest.map_or_else(String::new, |choice| format!("; did you mean `{}`?", choice.as_ref()))
}

/// Whether the process, or the system, has no file descriptor left.
pub(crate) fn is_out_of_files(error: &std::io::Error) -> bool {
    const ENFILE: i32 = 23;
    const EMFILE: i32 = 24;
    matches!(error.raw_os_error(), Some(ENFILE | EMFILE))
}

/// An I/O error's text, with the name of the limit if it is that of open files.
pub(crate) fn explain_io(error: &std::io::Error) -> String {
    match is_out_of_files(error) {
        true => format!("{error}; raise the limit on open files, `ulimit -n`"),
        false => error.to_string(),
    }
}

/// At most `limit` bytes of `text`, for a message.
pub(crate) fn excerpt(text: &str, limit: usize) -> String {
    let end = text.floor_char_boundary(limit);
    if end == text.len() { text.to_owned() } else { format!("{}…", &text[..end]) }
}
