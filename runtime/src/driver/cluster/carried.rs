//! The batches that a link has lately carried in entries.
//!
//! Output goes to a standby, and then to its receiver. If those share a node, the second message only
//! refers to the first. Both ends keep the same list, which ends with the link.

use std::collections::VecDeque;

use standfast_replication::{ReplicaId, Weigh};

use crate::base::codec::{Packet, PacketId};
use crate::engine::node::NodeMessage;
use crate::engine::replica::{Envelope, Message};

/// These two are part of the wire.
const MOST_BYTES: usize = 8 << 20;
const MOST_BATCHES: usize = 1024;

/// The latest first, each with its weight. `None` stands for a part of a batch.
pub(super) struct Carried<B> {
    batches: VecDeque<(Option<B>, usize)>,
    bytes: usize,
}

impl<B> Default for Carried<B> {
    fn default() -> Self {
        Self { batches: VecDeque::new(), bytes: 0 }
    }
}

impl<B> Carried<B> {
    /// Takes each message, in the order in which they cross.
    pub(super) fn note(&mut self, message: &Message, keep: fn(&Packet) -> B) {
        let Message::Append { append, .. } = message else { return };
        for chunk in append.entries.iter().flat_map(|entry| entry.outputs()) {
            let bytes = chunk.bytes().min(MOST_BYTES + 1);
            self.batches.push_front((chunk.whole_batch().map(keep), bytes));
            self.bytes += bytes;
            while self.bytes > MOST_BYTES || self.batches.len() > MOST_BATCHES {
                self.bytes -= self.batches.pop_back().map_or(0, |(_, bytes)| bytes);
            }
        }
    }
}

impl Carried<PacketId> {
    /// What can be sent instead of `envelope`, if the other end has its batch.
    pub(super) fn shorten(
        &self,
        to: ReplicaId,
        envelope: &Envelope<Message>,
    ) -> Option<NodeMessage> {
        let Message::Data { channel, barrier, run: Some((at, chunk)) } = &envelope.body else {
            return None;
        };
        let (batch, mut chunk) = (chunk.whole_batch()?, chunk.clone());
        let ago =
            self.batches.iter().position(|(id, _)| id.as_ref().is_some_and(|id| id.is(batch)))?;
        chunk.set_batch(Packet::encoded(Vec::new()));
        let body = Message::Data { channel: *channel, barrier: *barrier, run: Some((*at, chunk)) };
        Some(NodeMessage::Again(to, Envelope { body, ..*envelope }, ago))
    }
}

impl Carried<Packet> {
    /// Gives a shortened message its batch back.
    pub(super) fn restore(
        &self,
        mut envelope: Envelope<Message>,
        ago: usize,
    ) -> Option<Envelope<Message>> {
        let Message::Data { run: Some((_, chunk)), .. } = &mut envelope.body else { return None };
        let (batch, bytes) = self.batches.get(ago)?;
        chunk.set_batch(batch.clone().filter(|_| *bytes == chunk.bytes())?);
        Some(envelope)
    }
}

#[cfg(test)]
mod tests {
    use standfast_replication::{Append, EntryIndex, Fence, Position, Run, TaskId};

    use super::*;
    use crate::base::codec::{self, FrameKind};
    use crate::base::time::Timestamp;
    use crate::dataflow::flow::{Chunk, Element};
    use crate::engine::task::Entry;

    fn crossed(message: &NodeMessage) -> NodeMessage {
        codec::unframe(FrameKind::Message, &message.frame().unwrap()).unwrap()
    }

    #[test]
    fn output_that_crossed_in_an_entry_is_referred_to_until_both_ends_forget_it() {
        let (to, chunk) =
            (ReplicaId(1), Chunk::of([Element::Record("x".repeat(100), Timestamp::MIN)]));
        let (entries, none) = (vec![Entry::of_output(chunk.clone())], EntryIndex(0));
        let append = Append { whole: false, after: none, entries, commit: none, floor: none };
        let body = Message::Append { append, image: None };
        let entry = Envelope { from: ReplicaId(2), task: TaskId(0), fence: Fence::default(), body };
        let data = |chunk| Envelope {
            body: Message::Data { channel: 0, barrier: None, run: Some((Position(5), chunk)) },
            ..entry.clone()
        };
        let (mut sender, mut receiver) = (Carried::default(), Carried::default());
        assert!(sender.shorten(to, &data(chunk.clone())).is_none());

        let (mut next, mut referred) = (entry.clone(), 0);
        for _ in 0..=MOST_BATCHES {
            sender.note(&next.body, PacketId::of);
            let NodeMessage::Message(_, copy) = crossed(&NodeMessage::Message(to, next)) else {
                panic!()
            };
            receiver.note(&copy.body, Packet::clone);
            next = copy;
            let Some(short) = sender.shorten(to, &data(chunk.clone())) else { continue };
            let NodeMessage::Again(_, envelope, ago) = crossed(&short) else { panic!() };
            let restored = NodeMessage::Message(to, receiver.restore(envelope, ago).unwrap());
            let whole = NodeMessage::Message(to, data(chunk.clone())).frame().unwrap();
            assert!(
                restored.frame().unwrap() == whole && short.frame().unwrap().len() < whole.len()
            );
            assert!(sender.shorten(to, &data(chunk.slice(0, 0))).is_none());
            referred += 1;
        }
        assert_eq!(referred, MOST_BATCHES);
    }

    #[test]
    fn the_sample_of_an_entry_and_a_reference_to_its_output_is_read() {
        let sample = include_bytes!("../../../tests/samples/wire-2-again");
        let messages =
            codec::frames(sample).map(|it| codec::unframe(FrameKind::Message, it).unwrap());
        let [NodeMessage::Message(_, entry), NodeMessage::Again(_, short, ago)] =
            &Vec::from_iter(messages)[..]
        else {
            panic!()
        };
        let mut receiver = Carried::default();
        receiver.note(&entry.body, Packet::clone);
        let restored = receiver.restore(short.clone(), *ago).unwrap();
        let Message::Data { run: Some((Position(5), chunk)), .. } = restored.body else { panic!() };
        assert_eq!(chunk.stretch::<String>().unwrap().records, ["x".repeat(100)]);
    }
}
