//! Rules of the protocol that are checked while it runs, in release builds too.

use std::fmt;

/// What a broken invariant unwinds with. It is never a fault of a user's code or of a record.
#[derive(Clone, Debug)]
pub struct BrokenInvariant(String);

impl BrokenInvariant {
    /// Unwinds, without a word on standard error: whoever catches this reports it.
    #[cold]
    #[inline(never)]
    #[track_caller]
    pub fn raise(rule: fmt::Arguments<'_>) -> ! {
        let place = std::panic::Location::caller();
        std::panic::resume_unwind(Box::new(Self(format!("{rule} ({place})"))))
    }
}

impl fmt::Display for BrokenInvariant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a bug in Standfast broke one of its rules; please report it: {}", self.0)
    }
}

/// States a rule. If it does not hold, the job fails as the library's own fault.
///
/// Use it for each entry, run or message, and never for each record. What comes from a file or
/// from another node is input, and gets an error instead.
#[macro_export]
macro_rules! invariant {
    ($holds:expr, $($rule:tt)+) => {
        if !$holds {
            $crate::BrokenInvariant::raise(format_args!($($rule)+))
        }
    };
}
