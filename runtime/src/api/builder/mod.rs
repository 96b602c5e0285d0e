//! The typed builder. It only records a graph; nothing runs until the job starts.

mod actors;
mod job;
mod joins;
mod keyed;
mod meaning;
mod migrations;
mod operators;
mod rows;
mod sessions;
mod stream;
mod tables;
mod updates;
mod windows;

use std::sync::Arc;

use parking_lot::Mutex;

pub use self::actors::ActorBuilder;
pub use self::job::Job;
pub use self::joins::Join;
pub use self::keyed::Keyed;
pub use self::sessions::SessionWindows;
pub use self::stream::Stream;
pub use self::tables::Table;
pub use self::updates::Regrouped;
pub use self::windows::Windows;
use crate::api::router_cell::RouterCell;
use crate::base::data::Data;
use crate::base::error::{Error, ErrorKind};
use crate::dataflow::graph::{Graph, Vertex};

/// The graph that a job and its streams share, and the line by which its handles will reach it.
#[derive(Clone, Debug, Default)]
struct Draft(Arc<Mutex<Graph>>, RouterCell);

impl Draft {
    fn add<T: Data>(&self, vertex: Vertex, timed: bool) -> Stream<T> {
        let id = self.0.lock().add(vertex);
        Stream::new(self.clone(), vec![id], timed)
    }

    /// Builder methods cannot fail, so that they chain. The start reports the first mistake.
    fn mistake(&self, operator: &str, message: impl std::fmt::Display) {
        self.0.lock().mistakes.push(Error::new(ErrorKind::Graph, message).in_operator(operator));
    }
}
