//! What travels to an instance. Keys and messages are encoded, so all actors share these types.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::base::codec::{self, Encoded, Packet, SmallBytes};
use crate::base::data::{Data, Key, LARGEST_RECORD_BYTES, Part, key_group};
use crate::base::error::{Error, Result, excerpt, fail};
use crate::base::trace::Trace;
use crate::dataflow::flow::{Flow, Route};
use crate::dataflow::operator::Origin;
use crate::dataflow::request::{NewRequest, Operation, RequestKey};
use crate::dataflow::shape::SEQUENCER;

/// That of an actor, a type of message or an effect.
pub(crate) type Name = SmallBytes;

/// How a step or a handler ended.
pub(super) type Outcome = Result<Encoded, Box<Error>>;

/// An instance's key group, and then its encoded key.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct Address(SmallBytes);

impl Address {
    pub(super) const NOBODY: Self = Self(SmallBytes::EMPTY);

    pub(crate) fn of<K: Key>(key: &K) -> Result<Self> {
        let bytes = codec::with_encoding(&[key_group(key) as u8], key, SmallBytes::new)?;
        check_size("the key", bytes.len()).map(|()| Self(bytes))
    }

    /// That of a `u64` in the sequencer, which has all groups.
    pub(super) fn of_number(number: u64) -> Self {
        const GROUP_AND_TYPE: [u8; 2] = [0, 0xcf];
        Self(SmallBytes::new(&[&GROUP_AND_TYPE[..], &number.to_be_bytes()].concat()))
    }

    /// One that names no instance, and leads to the task that has `group`.
    pub(crate) fn of_group(group: usize) -> Self {
        Self(SmallBytes::new(&[group as u8]))
    }

    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    /// The key, as it is encoded.
    pub(crate) fn encoded_key(&self) -> &[u8] {
        self.0.get(1..).unwrap_or_default()
    }

    #[inline]
    pub(crate) fn group(&self) -> usize {
        self.0.first().copied().unwrap_or_default().into()
    }

    pub(super) fn key<K: Key>(&self) -> Result<K> {
        codec::decode_data(self.encoded_key())
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&excerpt(&codec::preview_encoded(self.encoded_key()), 100))
    }
}

fn check_size(what: &str, bytes: usize) -> Result<()> {
    if bytes > LARGEST_RECORD_BYTES {
        fail!(Request, "{what} holds more than {} MiB", LARGEST_RECORD_BYTES >> 20);
    }
    Ok(())
}

/// Encodes `value`, which is `what`, if it can be sent.
pub(super) fn encode<T: Data>(what: &str, value: &T) -> Result<Encoded> {
    let encoded = Encoded::of(value)
        .map_err(|error| error.within(format_args!("{what} cannot be encoded")))?;
    check_size(what, encoded.len()).map(|()| encoded)
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Message {
    pub(super) name: Name,
    pub(super) body: Encoded,
    #[serde(default, skip_serializing_if = "Trace::is_none")]
    pub(super) trace: Trace,
}

impl Message {
    pub(crate) fn new<M: Data>(name: Name, message: &M) -> Result<Self> {
        Ok(Self { name, body: encode("the message", message)?, trace: Trace::NONE })
    }

    /// It as a part of `trace`.
    #[inline]
    pub(super) fn traced(self, trace: &Trace) -> Self {
        Self { trace: trace.clone(), ..self }
    }

    /// The one that has an instance do nothing but start.
    pub(super) fn start() -> Self {
        Self { name: Name::new(b"#start"), body: Encoded::unit(), trace: Trace::NONE }
    }
}

/// An instance of any actor.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(super) struct Instance {
    pub(super) actor: Name,
    pub(super) address: Address,
}

impl fmt::Display for Instance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.actor, self.address)
    }
}

/// Tells one step of one run of a handler from all others: the run's random id, plus the step's number.
pub(super) type StepId = u64;

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Caller {
    Handler(Instance, StepId),
    Request(Origin),
    /// A request that came to the task of this instance, which has passed it on.
    Home(Instance, Origin),
    /// A transaction that waits for the instance to start.
    Borrower(Serial),
}

/// Tells a transaction in the sequencer from all others. It is random.
pub(super) type Serial = u64;

/// A transaction, and its instances, each with whether it has to start if it does not exist.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Order {
    pub(super) message: Message,
    pub(super) instances: Vec<(Instance, bool)>,
    pub(super) revisions: u32,
    /// The digest of its first instance's row when it was last revised.
    pub(super) seen: Option<u64>,
}

impl Order {
    pub(crate) fn name(&self) -> Name {
        self.message.name.clone()
    }

    /// The actor and the instance that keep its request key.
    pub(crate) fn home(&self) -> Result<(Name, Address)> {
        Ok(match self.instances.first() {
            Some((first, _)) => (first.actor.clone(), first.address.clone()),
            None => (Name::new(SEQUENCER.as_bytes()), Address::of(&0u64)?),
        })
    }

    pub(super) fn traced(self, trace: &Trace) -> Self {
        Self { message: self.message.traced(trace), ..self }
    }

    pub(super) fn named(&self) -> Vec<Instance> {
        self.instances.iter().map(|it| it.0.clone()).collect()
    }
}

/// The state of an instance on its way, and the version that it has. It is `None` if the instance does not exist.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Row {
    pub(crate) version: u32,
    pub(crate) state: Option<Encoded>,
}

/// The sequencer's request for an instance, which has this `place` in a transaction.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Borrow {
    pub(super) serial: Serial,
    pub(super) place: u32,
    pub(super) starts: bool,
    /// The step that waits for the transaction, if a handler does.
    pub(super) call: Option<StepId>,
    /// How many instances the transaction has.
    pub(super) among: u32,
}

/// Mail for the sequencer.
#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Sequenced {
    Order(Order, Option<Caller>),
    /// It has no row if the instance is lent already.
    Granted {
        serial: Serial,
        place: u32,
        of: Instance,
        row: Option<Row>,
    },
    /// An instance will be granted, but its handler waits.
    Busy(Serial),
    Refused(Serial, Box<Error>),
    /// All that borrowed the instance have returned it.
    Ended(Instance),
}

/// A message, and who waits for its answer.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Letter {
    pub(super) message: Message,
    pub(super) caller: Option<Box<Caller>>,
}

impl Letter {
    /// The step that waits for it, if it is a call.
    pub(super) fn call(&self) -> Option<StepId> {
        if let Some(&Caller::Handler(_, step)) = self.caller.as_deref() { Some(step) } else { None }
    }
}

/// Follows calls from handler to handler, to see whether they come back to where it began.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct CycleProbe {
    /// Random, and the same in all probes that began together.
    pub(super) wave: u64,
    /// Whether it began at a handler with many calls.
    pub(super) is_wide: bool,
    /// Each instance that it has passed, with the call that it followed from there.
    pub(super) path: Vec<(Instance, StepId)>,
    /// The greatest of those calls that wait in a mailbox, and whose mailbox that is.
    pub(super) victim: Option<(StepId, Instance)>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Content {
    Letter(Letter),
    Outcome(StepId, Outcome),
    /// From the primary itself: the program may not fit the instance's run.
    Check,
    Probe(Box<CycleProbe>),
    /// Take this call out of the mailbox, and answer it with the error.
    Withdraw(StepId, Box<Error>),
    Sequenced(Box<Sequenced>),
    Borrow(Borrow),
    /// One transaction is done with the instance, and may have changed it.
    Return(Option<Row>),
    /// A record that a transaction emits.
    Emit(Encoded),
    /// The outcome of a request that the instance's task passed on.
    Settled(Box<Origin>, Outcome),
    /// The transaction for which this step waits has other instances now.
    Revised(StepId, Box<Order>),
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Mail {
    pub(super) to: Address,
    pub(super) content: Content,
}

impl Mail {
    /// A message whose answer nobody waits for.
    pub(crate) fn told(to: Address, message: Message) -> Self {
        Self { to, content: Content::Letter(Letter { message, caller: None }) }
    }

    /// The instance and its new row, if this brings one from a transaction.
    pub(crate) fn returned_row(&self) -> Option<(&Address, &Row)> {
        if let Content::Return(Some(row)) = &self.content { Some((&self.to, row)) } else { None }
    }
}

/// What the application asks of an instance.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Command {
    Ask(Message),
    Tell(Message),
    Cancel,
    Transact(Order),
    /// Gives up the dead letter that has this id, and perhaps tries it again.
    TakeDeadLetter {
        id: u64,
        retries: bool,
    },
}

impl Command {
    /// What the digest in its request key has beside that of the message, which is all that a service's has.
    pub(super) fn salt(&self) -> u64 {
        match self {
            Self::Ask(message) => codec::digest(&(true, &message.name)),
            Self::Tell(message) => codec::digest(&(false, &message.name)),
            Self::Cancel | Self::Transact(_) | Self::TakeDeadLetter { .. } => 1,
        }
    }

    /// A request to the instance `to`. Its request key holds within `scope`, and for this `message` alone.
    pub(crate) fn into_request(
        self,
        to: Address,
        (scope, message): (&impl Serialize, &impl Serialize),
        request_key: Option<&[u8]>,
    ) -> Result<NewRequest> {
        let group = to.group();
        let request_key = request_key.map(|it| RequestKey::new((scope, message), group, it));
        let request_key = request_key.transpose()?.map(|it| it.salted(self.salt()));
        let pair = (to, self);
        let bytes = codec::weigh(&pair);
        Ok(NewRequest {
            bytes,
            ..NewRequest::new(group, Operation::Handle(Packet::new(pair), request_key))
        })
    }
}

#[derive(Default)]
pub(crate) struct ByAddress;

impl Route<Mail> for ByAddress {
    #[inline]
    fn pick(&mut self, mail: &Mail, channels: usize, _: &mut usize, _: &mut Flow) -> Option<usize> {
        Some(Part::owner_of(mail.to.group(), channels))
    }

    fn group(mail: &Mail) -> Option<usize> {
        Some(mail.to.group())
    }

    /// The general way takes a tenth of the time of a `tell`.
    #[inline]
    fn heap_bytes(mail: &Mail) -> usize {
        match &mail.content {
            Content::Letter(Letter { message, caller: None }) => {
                mail.to.0.len() + message.name.len() + message.body.len()
            }
            _ => codec::heap_bytes(mail),
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn its_names_are_pinned() {
        crate::base::codec::assert_pinned::<(super::Mail, super::Command)>("mail-1");
    }
}
