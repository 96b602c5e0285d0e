//! Whether a value would come back as it is written.

use std::any::type_name;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::walk::{digest, digest_in_any_order};
use crate::base::error::{Result, contain, fail};

const PLAIN: &str = "bool char f32 f64 i8 i16 i32 i64 i128 isize u8 u16 u32 u64 u128 usize \
    alloc::string::String alloc::vec::Vec core::option::Option core::time::Duration";

/// Whether `T` is made only of types that always come back, and are written alike when equal.
pub(crate) fn is_plain<T>() -> bool {
    let name = type_name::<T>();
    let is_known = |part: &str| {
        part.starts_with("standfast::")
            || part.bytes().all(|byte| byte.is_ascii_digit())
            || PLAIN.split(' ').any(|plain| plain == part)
    };
    // `Some` of nothing is written as `None` is. Updates and changes hold their value in an `Option`.
    let wraps_in_option = name.contains("::Update<") || name.contains("::Change<");
    let nothings =
        if wraps_in_option { ["Option<", "()>"] } else { ["Option<core::option", "Option<()"] };
    !nothings.iter().any(|nothing| name.contains(nothing))
        && name.split(|it: char| !it.is_alphanumeric() && !"_:".contains(it)).all(is_known)
}

/// What a batch, a list or the like holds, as its user wrote it.
pub(super) fn contents<T>() -> &'static str {
    let inside = type_name::<T>().split_once('<').and_then(|(_, rest)| rest.strip_suffix('>'));
    inside.unwrap_or(type_name::<T>())
}

/// Fails unless `value`, which was encoded as `bytes`, is what those decode to.
pub(super) fn check<T: Serialize + DeserializeOwned>(value: &T, bytes: &[u8]) -> Result<()> {
    let is_same = |back: T| {
        digest(&back) == digest(value)
            || digest_in_any_order(&back) == digest_in_any_order(value)
            // It writes something else each time, as a time that has elapsed does.
            || digest(value) != digest(value)
    };
    let cause = match contain(|| super::decode_data(bytes).map(is_same)) {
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
        contents::<T>()
    )
}
