//! Windows of time, aggregated as records arrive.

mod aggregate;
mod count_distinct;
mod early;
mod migrating;
mod panes;
mod sessions;
mod slices;
mod spans;

pub(crate) use self::aggregate::{Aggregate, Fold};
pub(crate) use self::count_distinct::CountDistinct;
pub(crate) use self::early::Early;
pub use self::early::Revision;
pub(crate) use self::migrating::migrate_aggregates;
pub(crate) use self::panes::{Final, Pane, Panes, Results, panes};
pub use self::panes::{Timing, Windowed};
pub(crate) use self::sessions::Sessions;
pub(crate) use self::slices::Slices;
pub use self::spans::Window;
