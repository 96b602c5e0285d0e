//! What travels to an instance. Keys and messages are encoded, so all actors share these types.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::base::codec::{self, Encoded, SmallBytes};
use crate::base::data::{Data, Key, LARGEST_RECORD_BYTES, Part, key_group};
use crate::base::error::{Error, Result, excerpt, fail};
use crate::dataflow::flow::{Flow, Route};
use crate::dataflow::operator::Origin;

/// That of an actor, a type of message or an effect.
pub(crate) type Name = SmallBytes;

/// How a step or a handler ended.
pub(super) type Outcome = Result<Encoded, Box<Error>>;

/// An instance's key group, and then its encoded key.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct Address(SmallBytes);

impl Address {
    pub(crate) fn of<K: Key>(key: &K) -> Result<Self> {
        let bytes = codec::with_encoding(&[key_group(key) as u8], key, SmallBytes::new)?;
        check_size("the key", bytes.len()).map(|()| Self(bytes))
    }

    #[inline]
    pub(crate) fn group(&self) -> usize {
        self.0.first().copied().unwrap_or_default().into()
    }

    pub(super) fn key<K: Key>(&self) -> Result<K> {
        codec::decode_data(self.0.get(1..).unwrap_or_default())
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&excerpt(&codec::preview_encoded(self.0.get(1..).unwrap_or_default()), 100))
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
}

impl Message {
    pub(crate) fn new<M: Data>(name: Name, message: &M) -> Result<Self> {
        Ok(Self { name, body: encode("the message", message)? })
    }
}

/// An instance of any actor.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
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
}

/// What the application asks of an instance.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Command {
    Ask(Message),
    Tell(Message),
    Cancel,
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
