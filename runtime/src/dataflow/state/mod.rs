//! State that the runtime owns, so that it can ship, save, copy and undo it.

mod any_table;
mod budget;
mod cache;
mod collections;
mod directory;
mod disk_store;
mod eviction;
mod lookahead;
mod order;
mod owners;
mod paging;
mod queue;
mod rows;
mod selection;
mod table;
mod value;
mod written;

pub(crate) use self::any_table::{AnyTable, Share, StoredKeys, merged};
pub use self::budget::{KeyValueStore, MemoryBudget, Record, StateDisk};
pub use self::collections::{BroadcastState, Declare, ListState, ListView, MapState, MapView};
pub(crate) use self::collections::{Collection, SharedTable, find, items_of};
pub(crate) use self::directory::Slot;
pub(crate) use self::disk_store::{DiskStore, Usage};
pub(crate) use self::lookahead::Lookahead;
pub(crate) use self::queue::Queue;
pub(crate) use self::rows::{Rows, Scan};
pub(crate) use self::table::{ByKey, Sorted, Table};
pub use self::value::State;
