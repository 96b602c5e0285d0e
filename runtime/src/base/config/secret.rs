//! Passwords.

use std::fmt;

/// Text that stays out of logs.
#[derive(Clone, Default)]
pub(crate) struct Secret(pub(crate) String);

impl From<String> for Secret {
    fn from(text: String) -> Self {
        Self(text)
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("(hidden)")
    }
}

/// The text of a file, without the end of its line.
#[cfg(any(feature = "cluster", feature = "postgres", feature = "s3"))]
pub(crate) fn read_password(path: &std::path::Path) -> crate::base::error::Result<String> {
    let text = super::text::read_text(path).map_err(|error| {
        error.within(format_args!("cannot read a password from {}", path.display()))
    })?;
    Ok(text.trim_end_matches(['\r', '\n']).to_owned())
}
