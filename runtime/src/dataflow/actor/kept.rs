//! What an actor keeps of a request, so that a retry gets the same outcome.

use serde::{Deserialize, Serialize};

use super::mail::Outcome;
use crate::base::codec::{self, Encoded, Packet};
use crate::base::error::{Error, Result};

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Kept {
    Waiting,
    Answer(Encoded),
    Failure(Box<Error>),
    /// These two are what a service stored, whose name the actor has taken over.
    Ok(Box<rmpv::Value>),
    Err(Box<Error>),
}

impl Kept {
    pub(super) fn of(outcome: Outcome) -> Self {
        outcome.map_or_else(Self::Failure, Self::Answer)
    }

    pub(super) fn is_of_service(&self) -> bool {
        matches!(self, Self::Ok(_) | Self::Err(_))
    }

    /// None while it waits.
    pub(super) fn response(&self) -> Option<Result<Packet>> {
        match self {
            Self::Waiting => None,
            Self::Answer(answer) => Some(Ok(answer.to_packet())),
            Self::Ok(answer) => Some(codec::encode(answer).map(Packet::encoded)),
            Self::Failure(error) | Self::Err(error) => Some(Err(Error::clone(error))),
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn its_names_are_pinned() {
        crate::base::codec::assert_pinned::<super::Kept>("actor-outcome-1");
    }
}
