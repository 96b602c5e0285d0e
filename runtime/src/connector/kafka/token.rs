//! Messages that wait in a task's state for their commit.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_bytes::{ByteBuf, Bytes};

use crate::base::failure::Failure;

/// One message. It is stored as a list of its fields, in this order.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Outgoing<'a> {
    #[serde(borrow)]
    pub(super) key: Option<&'a Bytes>,
    pub(super) value: Option<&'a Bytes>,
    pub(super) topic: Option<&'a str>,
    pub(super) partition: Option<i32>,
    pub(super) timestamp: Option<i64>,
    pub(super) headers: Vec<(&'a str, &'a Bytes)>,
}

impl Outgoing<'_> {
    pub(super) fn pack(&self) -> Result<Vec<u8>, String> {
        let mut packed = Vec::with_capacity(self.bytes());
        rmp_serde::encode::write(&mut packed, self)
            .map(|()| packed)
            .map_err(|error| error.to_string())
    }

    /// Roughly what it takes on the wire.
    pub(super) fn bytes(&self) -> usize {
        let headers = self.headers.iter().map(|(name, value)| name.len() + value.len());
        20 + self.key.iter().chain(&self.value).map(|it| it.len()).chain(headers).sum::<usize>()
    }
}

/// A sink's token.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Transaction {
    /// Keys and values, in stored format 1.
    messages: Vec<(Option<String>, String)>,
    /// Runs of messages, each in one buffer after their count, as a token is copied several times.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    packed: Vec<Arc<ByteBuf>>,
    /// Whether its task has had an earlier batch, which the progress topic must then show.
    pub(super) follows: bool,
}

impl Transaction {
    pub(super) fn new(follows: bool) -> Self {
        Self { follows, ..Self::default() }
    }

    /// Adds messages that are [packed](Outgoing::pack).
    pub(super) fn extend(&mut self, packed: &[Vec<u8>]) {
        let mut run = Vec::with_capacity(9 + packed.iter().map(Vec::len).sum::<usize>());
        // Writing to a vector cannot fail.
        let _ = rmp::encode::write_uint(&mut run, packed.len() as u64);
        for message in packed {
            run.extend_from_slice(message);
        }
        self.packed.push(Arc::new(run.into()));
    }

    pub(super) fn messages(&self) -> Result<Vec<Outgoing<'_>>, Failure> {
        fn plain((key, value): &(Option<String>, String)) -> Outgoing<'_> {
            let key = key.as_ref().map(|key| Bytes::new(key.as_bytes()));
            Outgoing { key, value: Some(Bytes::new(value.as_bytes())), ..Outgoing::default() }
        }
        let mut all: Vec<_> = self.messages.iter().map(plain).collect();
        for run in &self.packed {
            let mut reader = rmp_serde::Deserializer::from_read_ref(&run[..]);
            for _ in 0..usize::deserialize(&mut reader).map_err(Failure::fatal)? {
                all.push(Outgoing::deserialize(&mut reader).map_err(Failure::fatal)?);
            }
        }
        Ok(all)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stored_run_of_messages_is_read_whole() {
        let stored = b"\x01\x96\xc4\x01k\xc0\xa1t\x02\x07\x91\x92\xa1h\xc4\x01v";
        let token = Transaction {
            packed: vec![Arc::new(stored.to_vec().into())],
            ..Transaction::default()
        };
        let [it] = &token.messages().unwrap()[..] else { panic!("it has one") };
        assert_eq!((it.key, it.value, it.topic), (Some(Bytes::new(b"k")), None, Some("t")));
        assert_eq!(
            (it.partition, it.timestamp, &it.headers[..]),
            (Some(2), Some(7), &[("h", Bytes::new(b"v"))][..])
        );
        let mut again = Transaction::default();
        again.extend(&[it.pack().unwrap()]);
        assert_eq!(again.packed, token.packed);
    }
}
