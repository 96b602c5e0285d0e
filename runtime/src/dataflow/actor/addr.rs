//! A reference to an instance.

use std::fmt;
use std::hash::{Hash, Hasher};

use serde::{Deserialize, Serialize};

use super::Actor;

/// The address of one instance of the actor `A`. It can be kept in state, and sent in a message. Get one from
/// [`Actor::at`] or [`Cx::addr`](crate::Cx::addr).
#[derive(Clone, Serialize, Deserialize)]
#[serde(transparent, bound = "")]
pub struct Addr<A: Actor>(A::Key);

impl<A: Actor> Addr<A> {
    pub(super) fn new(key: A::Key) -> Self {
        Self(key)
    }

    /// The instance's key.
    pub fn key(&self) -> &A::Key {
        &self.0
    }
}

impl<A: Actor> PartialEq for Addr<A> {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

impl<A: Actor> Eq for Addr<A> {}

impl<A: Actor> PartialOrd for Addr<A> {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        Some(self.cmp(other))
    }
}

impl<A: Actor> Ord for Addr<A> {
    fn cmp(&self, other: &Self) -> std::cmp::Ordering {
        self.0.cmp(&other.0)
    }
}

impl<A: Actor> Hash for Addr<A> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.hash(state);
    }
}

impl<A: Actor> fmt::Debug for Addr<A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Addr({})", crate::base::codec::preview(&self.0))
    }
}
