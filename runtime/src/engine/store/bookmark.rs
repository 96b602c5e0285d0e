//! How far the application has read an output.

use super::{Store, try_read, write};
use crate::base::codec::{self, FrameKind};
use crate::base::error::Result;
use crate::dataflow::endpoint::Bookmark;

pub(super) const BOOKMARKS: &str = "job/read-";

fn name(output: &str) -> String {
    format!("{BOOKMARKS}{:016x}", codec::digest(&output))
}

#[cfg(feature = "cli")]
pub(super) fn is_name(name: &str) -> bool {
    name.strip_prefix(BOOKMARKS).is_some_and(|digest| u64::from_str_radix(digest, 16).is_ok())
}

pub(crate) async fn read_bookmark(store: &dyn Store, output: &str) -> Result<Bookmark> {
    Ok(try_read(store, FrameKind::Bookmark, &name(output)).await?.unwrap_or_default())
}

pub(crate) async fn write_bookmark(
    store: &dyn Store,
    output: &str,
    place: &Bookmark,
) -> Result<()> {
    write(store, FrameKind::Bookmark, &name(output), place).await.map(drop)
}

#[cfg(test)]
mod tests {
    #[test]
    fn its_names_are_pinned() {
        super::codec::assert_pinned::<super::Bookmark>("bookmark-1");
    }
}
