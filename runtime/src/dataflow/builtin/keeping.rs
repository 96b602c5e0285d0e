//! How an operator keeps whole records that it never changes.

use std::borrow::Borrow;
use std::sync::Arc;

use crate::base::data::Data;

/// Both ways are stored alike.
pub(crate) trait Keeping: Send + Sync + 'static {
    type Of<T: Data>: Data + Borrow<T> + From<T>;

    fn into_record<T: Data>(kept: Self::Of<T>) -> T;

    fn copy<T: Data>(kept: &Self::Of<T>) -> T {
        kept.borrow().clone()
    }
}

/// In the row itself, for records that own no memory.
pub(crate) struct Inline;

impl Keeping for Inline {
    type Of<T: Data> = T;

    fn into_record<T: Data>(kept: T) -> T {
        kept
    }
}

/// Once for the batch that brought it, the row, its delta, a checkpoint and a standby in the same process.
pub(crate) struct Shared;

impl Keeping for Shared {
    type Of<T: Data> = Arc<T>;

    fn into_record<T: Data>(kept: Arc<T>) -> T {
        Arc::unwrap_or_clone(kept)
    }
}
