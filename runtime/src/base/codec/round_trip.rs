//! Whether a value would come back as it is written.

use std::any::TypeId;
use std::sync::LazyLock;

use super::addresses;
use super::reader::Lists;
use super::typed::{Storable, Typed};
use super::walk::digest;
use crate::base::error::{Result, contain, fail};

macro_rules! ids {
    ($($type:ty),*) => { [$(TypeId::of::<$type>()),*] };
}

/// The pairs of these types, and the pairs that `key_by` makes of those.
macro_rules! pairs {
    ($($first:ty),*) => {
        [$(ids!(
            ($first, u32), ($first, u64), ($first, i64), ($first, String),
            ($first, ($first, u32)), ($first, ($first, u64)), ($first, ($first, i64)), ($first, ($first, String))
        )),*]
    };
}

/// Whether `T` is one of the common types that always come back, and are written alike when equal.
/// Their checks are left out, to save time.
pub(crate) fn is_plain<T: 'static>() -> bool {
    static PLAIN: LazyLock<foldhash::HashSet<TypeId>> = LazyLock::new(|| {
        let single =
            ids!((), bool, char, u8, u16, u32, u64, usize, i8, i16, i32, i64, f32, f64, String);
        single.into_iter().chain(pairs!(u32, u64, i64, String).into_iter().flatten()).collect()
    });
    PLAIN.contains(&TypeId::of::<T>())
}

/// Compares the lists at the start of a struct with their encoding. An item is freed before the next is read,
/// which costs the allocator far less than a whole batch does.
pub(crate) struct ItemCheck<'a>(Lists<'a>);

impl ItemCheck<'_> {
    /// Whether the next list gives `items` back. If not, only [`check`] can tell whether that matters.
    pub(crate) fn gives<T: Storable>(&mut self, items: &[T]) -> bool {
        self.0.open() == Some(items.len())
            && items
                .iter()
                .all(|it| self.0.item::<T>().is_some_and(|back| digest(&back) == digest(it)))
    }
}

/// Whether `compare` is content with `bytes`.
pub(super) fn check_items(bytes: &[u8], compare: &dyn Fn(ItemCheck<'_>) -> bool) -> bool {
    contain(|| Lists::of(bytes).map(ItemCheck).is_some_and(compare)).unwrap_or(false)
}

/// Fails unless `value`, which was encoded as `bytes`, is what those decode to.
pub(super) fn check(value: &dyn Typed, bytes: &[u8]) -> Result<()> {
    let is_same = |back: Box<dyn Typed>| {
        (*back).digest() == value.digest()
            || (*back).digest_in_any_order() == value.digest_in_any_order()
            // The value writes something else each time, as a time that has elapsed does.
            || value.digest() != value.digest()
    };
    let cause = match contain(|| addresses::decode(bytes, value.decoder()).map(is_same)) {
        Ok(Ok(true)) => return Ok(()),
        Ok(Ok(false)) => "it is read back as another value, as `Some(None)` is".to_owned(),
        Ok(Err(error)) => error.to_string(),
        Err(caught) => format!("reading it panicked: {}", caught.users()?),
    };
    fail!(
        Encoding,
        "a value of `{}` would not come back from a checkpoint or from another node: {cause}; \
         make its `Deserialize` read what its `Serialize` writes (for `NA` in a file, use \
         `CsvSource::nulls`), or take the risk with `checkpoint.check_values = false`",
        value.name_of_contents()
    )
}
