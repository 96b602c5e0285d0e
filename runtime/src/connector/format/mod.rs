//! How records become the bytes of a message or a line, and back.
//!
//! Give a format to a connector's `format` method. Without one, it speaks [`Json`].

#[cfg(feature = "avro")]
mod avro;

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;

#[cfg(feature = "avro")]
pub use self::avro::Avro;
use super::json;
use crate::base::data::Data;
use crate::base::failure::Failure;

/// Why one record cannot be encoded or decoded. That makes it a poison record.
pub type Misfit = Box<dyn std::error::Error + Send + Sync>;

/// What [`Format::load`] returns.
pub type Loading<'a> = Pin<Box<dyn Future<Output = Result<(), Failure>> + Send + 'a>>;

/// A way to write records of the type `T` as bytes.
pub trait Format<T>: Send + Sync + 'static {
    /// The bytes of `record`.
    fn encode(&self, record: &T) -> Result<Vec<u8>, Misfit>;

    /// The record in `bytes`.
    fn decode(&self, bytes: &[u8]) -> Result<T, Misfit>;

    /// Fetches what is missing to decode `bytes`, or with `None` to encode, such as a schema. If
    /// that fails no record is blamed, and the connector tries again. The default needs nothing.
    fn load(&self, bytes: Option<&[u8]>) -> Option<Loading<'_>> {
        let _ = bytes;
        None
    }
}

/// One JSON value. A whole number may be written `12.0`, and NaN is refused.
#[derive(Clone, Copy, Debug, Default)]
pub struct Json;

impl<T: Data> Format<T> for Json {
    fn encode(&self, record: &T) -> Result<Vec<u8>, Misfit> {
        Ok(json::encode(record)?.into_bytes())
    }

    fn decode(&self, bytes: &[u8]) -> Result<T, Misfit> {
        Ok(json::decode(bytes)?)
    }
}

/// The bytes as they are: a `Vec<u8>`, or a `String` if they are UTF-8.
#[derive(Clone, Copy, Debug, Default)]
pub struct Raw;

impl Format<Vec<u8>> for Raw {
    fn encode(&self, record: &Vec<u8>) -> Result<Vec<u8>, Misfit> {
        Ok(record.clone())
    }

    fn decode(&self, bytes: &[u8]) -> Result<Vec<u8>, Misfit> {
        Ok(bytes.to_vec())
    }
}

impl Format<String> for Raw {
    fn encode(&self, record: &String) -> Result<Vec<u8>, Misfit> {
        Ok(record.clone().into_bytes())
    }

    fn decode(&self, bytes: &[u8]) -> Result<String, Misfit> {
        Ok(str::from_utf8(bytes)?.to_owned())
    }
}

/// A message of prost 0.14, without any framing. It must derive serde's traits too, as any record.
#[cfg(feature = "protobuf")]
#[derive(Clone, Copy, Debug, Default)]
pub struct Protobuf;

#[cfg(feature = "protobuf")]
impl<T: prost::Message + Default> Format<T> for Protobuf {
    fn encode(&self, record: &T) -> Result<Vec<u8>, Misfit> {
        Ok(record.encode_to_vec())
    }

    fn decode(&self, bytes: &[u8]) -> Result<T, Misfit> {
        Ok(T::decode(bytes)?)
    }
}

type Encode<T> = Arc<dyn Fn(&T) -> Result<Vec<u8>, Misfit> + Send + Sync>;
type Decode<T> = Arc<dyn Fn(&[u8]) -> Result<T, Misfit> + Send + Sync>;

/// A format made of a closure: one that decodes for a source, or one that encodes for a sink.
///
/// ```
/// use standfast::format::{Custom, Format};
///
/// let digits = Custom::decoding(|bytes| Ok(str::from_utf8(bytes)?.parse::<u32>()?));
/// assert_eq!(digits.decode(b"12").ok(), Some(12));
/// ```
pub struct Custom<T>(Option<Encode<T>>, Option<Decode<T>>);

impl<T> Custom<T> {
    /// A format for a sink.
    pub fn encoding(
        encode: impl Fn(&T) -> Result<Vec<u8>, Misfit> + Send + Sync + 'static,
    ) -> Self {
        Self(Some(Arc::new(encode)), None)
    }

    /// A format for a source.
    pub fn decoding(decode: impl Fn(&[u8]) -> Result<T, Misfit> + Send + Sync + 'static) -> Self {
        Self(None, Some(Arc::new(decode)))
    }
}

const WRONG_WAY: &str = "a sink needs `Custom::encoding`, and a source `Custom::decoding`";

impl<T: 'static> Format<T> for Custom<T> {
    fn encode(&self, record: &T) -> Result<Vec<u8>, Misfit> {
        self.0.as_ref().ok_or(WRONG_WAY)?(record)
    }

    fn decode(&self, bytes: &[u8]) -> Result<T, Misfit> {
        self.1.as_ref().ok_or(WRONG_WAY)?(bytes)
    }

    /// The mistake is the program's, and must not make poison of every record.
    fn load(&self, bytes: Option<&[u8]>) -> Option<Loading<'_>> {
        let is_wrong = bytes.is_some() != self.1.is_some();
        is_wrong.then(|| Box::pin(async { Err(Failure::fatal(WRONG_WAY)) }) as Loading<'_>)
    }
}

impl<T> fmt::Debug for Custom<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Custom").finish_non_exhaustive()
    }
}
