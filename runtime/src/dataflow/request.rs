//! What an application asks of one task, from any node, and what it gets back.

use std::borrow::Borrow;
use std::ops::{Bound, RangeBounds};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use standfast_replication::HostId;

use crate::base::codec::{self, AllowedLoss, Packet};
use crate::base::data::{Data, Key, LARGEST_RECORD_BYTES, Part, key_group};
use crate::base::error::{Error, ErrorKind, Result, contain, fail};

use crate::base::trace::Trace;

/// The most rows that one read gives.
pub(crate) const LONGEST_PAGE: usize = 10_000;
const LARGEST_PAGE_BYTES: usize = 64 << 20;
const LONGEST_REQUEST_KEY_BYTES: usize = 256;

/// One life of one process that asks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Caller {
    /// Random.
    pub id: u64,
    /// Its node, in a cluster.
    pub host: Option<HostId>,
}

/// An operation on its way to a primary, with its caller. It may arrive many times, and at many primaries.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Request {
    pub(crate) caller: Caller,
    pub(crate) number: u64,
    /// It has one if the task must know it again by its number. The caller waits for no such
    /// request to this operator below the floor.
    pub(crate) floor: Option<u64>,
    /// After this long the caller has given up, or asked again.
    #[serde(rename = "patience")]
    pub(crate) timeout: Duration,
    #[serde(rename = "wish")]
    pub(crate) operation: Operation,
    /// For a read: the largest answer that the caller has room for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) room: Option<usize>,
    /// Whether the caller has another version of the program than runs the job.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) is_foreign: bool,
    #[serde(default, skip_serializing_if = "Trace::is_none")]
    pub(crate) trace: Trace,
    /// For a read that has waited at a primary: see [`Acting::hold_read`](crate::dataflow::logic::Acting::hold_read).
    #[serde(skip)]
    pub(crate) awaited: Option<u64>,
}

impl Request {
    /// What `packet` holds, unless another version of the program would take in only part of it.
    pub(crate) fn unpack<'a, T: Data>(&self, packet: &'a Packet) -> Result<&'a T> {
        let allowed_loss = AllowedLoss { operator: "", dropped: &[], is_lenient: false };
        if self.is_foreign && packet.check_fit::<T>(allowed_loss).is_err() {
            fail!(
                Incompatible,
                "the job runs another version of the program than the node that asks, and cannot read all of this"
            );
        }
        packet.get()
    }
}

/// Only a caller with another type of key asks a task that does not have the key.
pub(crate) fn check_owner(key: &impl Serialize, part: Part) -> Result<()> {
    if !part.owns_key(key) {
        fail!(Incompatible, "it was asked with another type of key than it has");
    }
    Ok(())
}

/// What became of a [`Request`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Response {
    pub(crate) caller: u64,
    pub(crate) number: u64,
    pub(crate) outcome: Result<Packet>,
    /// What the answer weighs, or would have if there had been room for it.
    #[serde(default)]
    pub(crate) bytes: usize,
}

/// What is asked.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Operation {
    /// Handle this key and message.
    #[serde(rename = "Request")]
    Handle(Packet, Option<RequestKey>),
    /// Take these records in.
    Push(Packet),
    /// Take no more requests or records.
    End,
    /// Drop the output below this offset.
    Acknowledge(u64),
    /// Change nothing.
    Read(Read),
}

/// What tells a retry from a new request. The stored format fixes how it is made.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct RequestKey {
    /// The key's group, and 120 bits of the SHA-256 of that key and the request key.
    pub(crate) name: (u64, u64),
    /// The digest of the message.
    pub(crate) message: u64,
}

/// A look at a task's state.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs, reason = "each variant's text describes its fields")]
pub enum Read {
    /// The state of a key, as a list of at most one.
    State(Packet),
    /// The items within `range` that `key` has in the map `table`, less the first `skip`.
    Items { table: String, key: Packet, range: Packet, skip: usize, limit: usize },
    /// The first keys within `range`, with their state, of the groups from `group` on. The
    /// answer also names the first group that the task does not have.
    Scan { range: Packet, group: usize, limit: usize },
    /// The state of an actor's instance as for `State`, with its digest, once that is not the one `seen`.
    Watch { key: Packet, seen: Option<u64> },
    /// Once an actor's task has nothing to do: a digest of all mail that it has had and sent, and the first
    /// key group that it does not have.
    Idle,
    /// The address of the actor's instance that has this key. Any task of the actor can tell.
    Address(Packet),
    /// The dead letters that an actor keeps in the first group from this one on that has any, and the next group.
    DeadLetters(usize),
    /// Output from this offset on, once there is some. The reader has acknowledged so much.
    Output { from: Option<u64>, acknowledged: u64 },
}

/// The answer to [`Read::Output`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Fetched<T> {
    /// The offset of the first record.
    pub first: u64,
    /// There are none only at the end of the stream.
    pub records: Vec<T>,
}

/// A range as it travels.
pub(crate) type Bounds<K> = (Bound<K>, Bound<K>);

pub(crate) fn bounds<K: Key>(range: impl RangeBounds<K>) -> Packet {
    Packet::new::<Bounds<K>>((range.start_bound().cloned(), range.end_bound().cloned()))
}

/// An operation, with the key group whose task it is for.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NewRequest {
    pub(crate) group: usize,
    pub(crate) operation: Operation,
    /// Roughly what it weighs.
    pub(crate) bytes: usize,
    /// See [`Request::room`].
    pub(crate) room: Option<usize>,
    pub(crate) trace: Trace,
}

impl NewRequest {
    /// An operation that weighs next to nothing.
    pub fn new(group: usize, operation: Operation) -> Self {
        Self { group, operation, bytes: 0, room: None, trace: Trace::NONE }
    }

    /// A request. It fails if that could not be sent or kept.
    pub fn request<K: Key, M: Data>(
        key: K,
        message: M,
        request_key: Option<&[u8]>,
    ) -> Result<Self> {
        let pair = (key, message);
        let bytes = measure("the request", &pair, LARGEST_RECORD_BYTES)?;
        let group = key_group(&pair.0);
        let request_key =
            request_key.map(|it| RequestKey::new((&pair.0, &pair.1), group, it)).transpose()?;
        Ok(Self { bytes, ..Self::new(group, Operation::Handle(Packet::new(pair), request_key)) })
    }

    /// Whether it ends a service.
    pub fn is_end(&self) -> bool {
        matches!(self.operation, Operation::End)
    }

    /// Records for a pushed input, which have been measured.
    pub fn push<T: Data>(records: Vec<T>) -> Self {
        Self::new(0, Operation::Push(Packet::new(records)))
    }

    /// A read of one key's state.
    pub fn state<K: Key>(key: K) -> Result<Self> {
        Self::read(key, Read::State)
    }

    pub(crate) fn read<K: Key>(key: K, read: impl FnOnce(Packet) -> Read) -> Result<Self> {
        let bytes = measure("the key", &key, LARGEST_RECORD_BYTES)?;
        Ok(Self { bytes, ..Self::new(key_group(&key), Operation::Read(read(Packet::new(key)))) })
    }
}

impl Operation {
    /// Whether only its number tells a task that it has had it before. A request key does that
    /// too, unless the caller `may_outlast` the key.
    pub(crate) fn is_numbered(&self, may_outlast: bool) -> bool {
        match self {
            Self::Handle(_, request_key) => request_key.is_none() || may_outlast,
            operation => matches!(operation, Self::Push(_)),
        }
    }

    /// Whether backpressure may wait for it, so that it must not wait for backpressure.
    pub(crate) fn makes_room(&self) -> bool {
        self.is_standing() || matches!(self, Self::Read(Read::Output { .. } | Read::Idle))
    }

    /// Whether it should be sent again in each new generation, which may have forgotten it.
    pub(crate) fn is_standing(&self) -> bool {
        matches!(self, Self::End | Self::Acknowledge(_))
    }
}

impl RequestKey {
    pub(crate) fn new(
        (key, message): (&impl Serialize, &impl Serialize),
        group: usize,
        text: &[u8],
    ) -> Result<Self> {
        if !(1..=LONGEST_REQUEST_KEY_BYTES).contains(&text.len()) {
            fail!(
                Request,
                "a request key must have 1 to {LONGEST_REQUEST_KEY_BYTES} bytes, and this has {}",
                text.len()
            );
        }
        // Clients choose these, so no quicker hash will do. An encoded key shows where it ends.
        let hash = Sha256::new().chain_update(codec::encode(key)?).chain_update(text).finalize();
        let word = |bytes: &[u8]| bytes.iter().fold(0, |word, &byte| word << 8 | u64::from(byte));
        let name = ((group as u64) << 56 | word(&hash[..7]), word(&hash[7..15]));
        Ok(Self { name, message: codec::digest(message) })
    }

    /// Adds `salt` to the digest of the message, or takes it out again.
    pub(crate) fn salted(self, salt: u64) -> Self {
        Self { message: self.message ^ salt, ..self }
    }

    pub(crate) fn group_of(name: (u64, u64)) -> usize {
        (name.0 >> 56) as usize
    }
}

/// The error for an answer that was given, but does not get to its caller whole.
pub(crate) fn unreadable(cause: Error) -> Error {
    Error::new(ErrorKind::Incompatible, cause)
        .within("it was handled, but its answer cannot be read here")
}

/// The size of `value`, if it can be sent to another node.
pub(crate) fn measure(what: &str, value: &impl Serialize, most_bytes: usize) -> Result<usize> {
    let refuse = |cause: &dyn std::fmt::Display| {
        Error::new(ErrorKind::Encoding, format!("{what} cannot be encoded: {cause}"))
    };
    let measured = contain(|| codec::measure(value)).map_err(|panic| refuse(&panic))?;
    match measured.map_err(|error| refuse(&error))? {
        bytes if bytes <= most_bytes => Ok(bytes),
        _ => fail!(Request, "{what} holds more than {} MiB", most_bytes >> 20),
    }
}

/// Copies of `rows`, unless they are too many bytes for one answer.
pub(crate) fn page<K: Key, V: Data>(
    rows: impl Iterator<Item = (impl Borrow<K>, impl Borrow<V>)>,
) -> Result<Vec<(K, V)>> {
    let (mut page, mut bytes) = (Vec::new(), 0);
    for (key, value) in rows {
        let (key, value) = (key.borrow(), value.borrow());
        bytes += measure("a row", &(key, value), LARGEST_PAGE_BYTES)?;
        if bytes > LARGEST_PAGE_BYTES {
            fail!(Request, "the page holds more than 64 MiB; ask for fewer rows");
        }
        page.push((key.clone(), value.clone()));
    }
    Ok(page)
}
