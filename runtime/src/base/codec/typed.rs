//! A value without its type. All that is done to check a value goes through this, and so is compiled once
//! and not for each type.

use std::any::{Any, type_name};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{reader, walk, writer};
use crate::base::error::Result;

/// What can be stored, and sent to another node.
pub trait Storable: Serialize + DeserializeOwned + Send + Sync + 'static {}

impl<T: Serialize + DeserializeOwned + Send + Sync + 'static> Storable for T {}

/// Reads a value of one type. With the flag set, a part that has two forms takes the one for people.
pub(super) type Decoder = fn(&[u8], bool) -> Result<Box<dyn Typed>>;

pub(super) fn decoder<T: Storable>() -> Decoder {
    |bytes, as_text| match reader::read::<T>(bytes, as_text) {
        Ok(value) => Ok(Box::new(value)),
        Err(error) => Err(super::encoding(error)),
    }
}

pub(super) trait Typed: Any + Send + Sync {
    fn encode(&self) -> Result<Vec<u8>>;
    fn decoder(&self) -> Decoder;
    fn digest(&self) -> u64;
    fn digest_in_any_order(&self) -> u64;
    fn weigh(&self) -> usize;
    fn name(&self) -> &'static str;
}

impl<T: Storable> Typed for T {
    fn encode(&self) -> Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(64);
        writer::write(&mut bytes, self).map_err(super::encoding)?;
        Ok(bytes)
    }

    fn decoder(&self) -> Decoder {
        decoder::<T>()
    }

    fn digest(&self) -> u64 {
        walk::digest(self)
    }

    fn digest_in_any_order(&self) -> u64 {
        walk::digest_in_any_order(self)
    }

    fn weigh(&self) -> usize {
        super::weigh(self)
    }

    fn name(&self) -> &'static str {
        type_name::<T>()
    }
}

impl dyn Typed {
    /// The name of the type that a batch, a list or the like holds, for messages.
    pub(super) fn name_of_contents(&self) -> &'static str {
        let inside = self.name().split_once('<').and_then(|(_, rest)| rest.strip_suffix('>'));
        inside.unwrap_or(self.name())
    }
}
