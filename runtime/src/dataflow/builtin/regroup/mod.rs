//! Results over rows that change. One operator knows each row, and tells its group what became of it.

mod aggregate;
mod rows;
mod top;

use serde::{Deserialize, Serialize};

pub(crate) use self::aggregate::GroupAggregate;
pub(crate) use self::rows::Regroup;
pub(crate) use self::top::GroupTop;

/// A row as one group had it, and as it has it now.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Change<K, V> {
    key: K,
    old: Option<V>,
    new: Option<V>,
}

#[cfg(test)]
mod tests {
    #[test]
    fn its_names_are_pinned() {
        crate::base::codec::assert_pinned::<super::Change<u8, bool>>("change-1");
    }
}
