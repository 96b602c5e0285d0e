//! A value of a user's type, passed through code that does not know the type.

use std::any::{Any, type_name};
use std::fmt;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_bytes::ByteBuf;

use super::fit::{self, AllowedLoss};
use super::typed::{Decoder, Storable, Typed, decoder};
use super::{ItemCheck, addresses, round_trip};
use crate::base::error::{Error, ErrorKind, Result, fail};

enum Form {
    /// A batch often goes both to a follower and downstream. It is encoded once for both, and once found to come back.
    Typed(Box<dyn Typed>, OnceLock<Vec<u8>>, OnceLock<()>),
    Encoded(ByteBuf, OnceLock<Box<dyn Typed>>),
}

/// A shared value. It is encoded only if it leaves the process, and decoded only when it is used.
#[derive(Clone)]
pub struct Packet(Arc<(Form, OnceLock<EncodePart>)>);

/// Encodes some of the elements of a value that has such.
pub(crate) type EncodePart = fn(&Packet, Range<usize>) -> Result<Vec<u8>>;

/// Whether all the user's values in a packet come back.
pub(crate) type CompareItems = fn(&Packet, ItemCheck<'_>) -> bool;

/// Knows a packet again, without keeping it alive.
#[cfg(feature = "cluster")]
pub(crate) struct PacketId(std::sync::Weak<(Form, OnceLock<EncodePart>)>);

#[cfg(feature = "cluster")]
impl PacketId {
    pub(crate) fn of(packet: &Packet) -> Self {
        Self(Arc::downgrade(&packet.0))
    }

    pub(crate) fn is(&self, packet: &Packet) -> bool {
        self.0.as_ptr() == Arc::as_ptr(&packet.0)
    }
}

impl Packet {
    pub(crate) fn new<T: Storable>(value: T) -> Self {
        Self(Arc::new((
            Form::Typed(Box::new(value), OnceLock::new(), OnceLock::new()),
            OnceLock::new(),
        )))
    }

    /// The value, if it is a `T`.
    pub fn get<T: Storable>(&self) -> Result<&T> {
        let value = self.typed(decoder::<T>())?;
        match (value as &dyn Any).downcast_ref() {
            Some(value) => Ok(value),
            None => Err(mismatch(value, type_name::<T>())),
        }
    }

    /// The value, which `decoder` reads if that has yet to be done.
    fn typed(&self, decoder: Decoder) -> Result<&dyn Typed> {
        match &self.0.0 {
            Form::Typed(value, ..) => Ok(&**value),
            Form::Encoded(bytes, decoded) => match decoded.get() {
                Some(value) => Ok(&**value),
                None => {
                    addresses::decode(bytes, decoder).map(|value| &**decoded.get_or_init(|| value))
                }
            },
        }
    }

    /// The first value of a list of `T`.
    pub(crate) fn first<T: Storable + Clone>(&self) -> Result<Option<T>> {
        let wanted = type_name::<T>();
        match (self.get::<Vec<T>>(), &self.0.0) {
            (Ok(all), _) => Ok(all.first().cloned()),
            (Err(_), Form::Typed(value, ..)) => {
                fail!(Encoding, "it is a `{}`, not a `{wanted}`", value.name_of_contents())
            }
            (Err(error), _) => Err(error.within(format_args!("it is not a `{wanted}`"))),
        }
    }

    /// Fails if a value that was made here would not come back from its encoded form.
    pub(crate) fn check_round_trip(&self, compare: CompareItems) -> Result<()> {
        if let Form::Typed(value, _, checked) = &self.0.0
            && checked.get().is_none()
        {
            let bytes = self.bytes()?;
            if !round_trip::check_items(bytes, &|items| compare(self, items)) {
                round_trip::check(&**value, bytes)?;
            }
            let _ = checked.set(());
        }
        Ok(())
    }

    /// Fails if a value that was made elsewhere has parts that a `T` does not read.
    pub(crate) fn check_fit<T: Storable>(&self, allowed_loss: AllowedLoss<'_>) -> Result<()> {
        match &self.0.0 {
            Form::Typed(..) => Ok(()),
            Form::Encoded(bytes, _) => fit::check(self.get::<T>()?, bytes, allowed_loss),
        }
    }

    /// Roughly how many bytes it holds.
    pub(crate) fn weigh(&self) -> usize {
        match &self.0.0 {
            Form::Typed(value, ..) => (**value).weigh(),
            Form::Encoded(bytes, _) => bytes.len(),
        }
    }

    pub(crate) fn bytes(&self) -> Result<&[u8]> {
        match &self.0.0 {
            Form::Typed(value, encoded, _) => match encoded.get() {
                Some(bytes) => Ok(bytes),
                None => (**value).encode().map(|bytes| &encoded.get_or_init(|| bytes)[..]),
            },
            Form::Encoded(bytes, _) => Ok(bytes),
        }
    }

    /// How to encode a part of it, once someone who knows its type has said so.
    pub(crate) fn encode_part(&self) -> &OnceLock<EncodePart> {
        &self.0.1
    }

    pub(crate) fn encoded(bytes: Vec<u8>) -> Self {
        Self(Arc::new((Form::Encoded(bytes.into(), OnceLock::new()), OnceLock::new())))
    }
}

#[cold]
fn mismatch(value: &dyn Typed, wanted: &str) -> Error {
    Error::new(ErrorKind::Encoding, format!("it is a `{}`, not a `{wanted}`", value.name()))
}

impl Serialize for Packet {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(self.bytes().map_err(serde::ser::Error::custom)?)
    }
}

impl<'de> Deserialize<'de> for Packet {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(Self::encoded(ByteBuf::deserialize(deserializer)?.into_vec()))
    }
}

impl fmt::Debug for Packet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Packet")
    }
}
