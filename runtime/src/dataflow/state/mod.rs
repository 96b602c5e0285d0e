//! State that the runtime owns, so that it can ship, save, copy and undo it.

mod any_table;
mod budget;
mod cache;
mod capture;
mod collections;
mod copying;
mod directory;
mod disk_store;
mod eviction;
mod fetching;
mod index;
mod items;
mod lookahead;
mod order;
mod owner;
mod owners;
mod paging;
mod queue;
mod reclaiming;
mod rows;
mod runs;
mod sharing;
mod table;
#[cfg(test)]
mod tests;
mod value;
mod written;

pub(crate) use self::any_table::{AnyTable, Share, StoredKeys, merged};
pub use self::budget::{BlockStore, MemoryBudget, Sizes, StateDisk};
pub use self::collections::{BroadcastState, Declare, ListState, ListView, MapState, MapView};
pub(crate) use self::collections::{Collection, SetView, SharedTable, find, items_of};
pub(crate) use self::directory::Slot;
pub(crate) use self::disk_store::{DiskStore, Usage};
pub(crate) use self::index::{ByKey, Sorted};
pub(crate) use self::lookahead::Lookahead;
pub(crate) use self::queue::Queue;
pub(crate) use self::rows::{Rows, Scan};
pub(crate) use self::sharing::SharedRuns;
pub(crate) use self::table::Table;
pub use self::value::State;
