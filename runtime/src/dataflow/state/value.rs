//! One key's state, as user code sees it.

use std::fmt;
use std::ops::{Deref, DerefMut};

/// The state of the current key. It reads as `S::default()` until it is first written.
///
/// Use it like a `&mut S`. Only a mutable use counts as a write, and only writes are replicated.
pub struct State<'a, S> {
    value: &'a mut Option<S>,
    default: &'a S,
    written: &'a mut bool,
}

impl<'a, S> State<'a, S> {
    #[inline]
    pub(crate) fn new(value: &'a mut Option<S>, default: &'a S, written: &'a mut bool) -> Self {
        Self { value, default, written }
    }

    /// Whether the key has no stored state.
    pub fn is_vacant(&self) -> bool {
        self.value.is_none()
    }

    /// Deletes the key's state and returns it, which frees its memory.
    pub fn discard(&mut self) -> Option<S> {
        *self.written |= self.value.is_some();
        self.value.take()
    }
}

impl<S> Deref for State<'_, S> {
    type Target = S;

    #[inline]
    fn deref(&self) -> &S {
        self.value.as_ref().unwrap_or(self.default)
    }
}

impl<S: Default> DerefMut for State<'_, S> {
    #[inline]
    fn deref_mut(&mut self) -> &mut S {
        *self.written = true;
        self.value.get_or_insert_with(S::default)
    }
}

impl<S: fmt::Debug> fmt::Debug for State<'_, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}
