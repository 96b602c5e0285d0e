//! The store, for an output that notes how far it was read.

use std::sync::Arc;

use crate::base::error::{Error, ErrorKind, Result};
use crate::dataflow::endpoint::{Bookmark, Bookmarks};
use crate::engine::store::{Store, read_bookmark, write_bookmark};

pub(crate) struct StoredBookmarks(pub(crate) Arc<dyn Store>);

/// Runs `call` on a thread of its own, as the caller may be inside an executor of any kind.
fn wait<T: Send>(call: impl Future<Output = Result<T>> + Send) -> Result<T> {
    let failed = |cause: &dyn std::fmt::Display| Error::new(ErrorKind::System, cause);
    std::thread::scope(|scope| {
        let thread =
            std::thread::Builder::new().spawn_scoped(scope, || futures::executor::block_on(call));
        thread.map_err(|error| failed(&error))?.join().map_err(|_| failed(&"the store panicked"))?
    })
}

impl Bookmarks for StoredBookmarks {
    fn load(&self, output: &str) -> Result<Bookmark> {
        wait(read_bookmark(&*self.0, output))
    }

    fn save(&self, output: &str, bookmark: &Bookmark) -> Result<()> {
        wait(write_bookmark(&*self.0, output, bookmark))
    }
}
