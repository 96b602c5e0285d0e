//! State that the runtime owns, so that it can ship, save, copy and undo it.

mod any_table;
mod caching;
mod collections;
mod directory;
mod lookahead;
mod order;
mod owners;
mod paging;
mod queue;
mod rows;
mod scratch;
mod selection;
mod shelf;
mod spill;
mod table;
mod value;
mod written;

pub(crate) use self::any_table::{AnyTable, Share, StoredKeys, merged};
pub use self::collections::{BroadcastState, Declare, ListState, ListView, MapState, MapView};
pub(crate) use self::collections::{Collection, SharedTable, find, items_of};
pub(crate) use self::directory::Slot;
pub(crate) use self::lookahead::Lookahead;
pub(crate) use self::queue::Queue;
pub(crate) use self::rows::{Rows, Scan};
pub use self::scratch::{Record, Scratch, ScratchDisk, Volume};
pub(crate) use self::shelf::{Shelf, Usage};
pub(crate) use self::table::{Sorted, Table};
pub use self::value::State;
