//! Short stories of failures, told to the state machines directly.

use std::ops::Range;

use standfast_replication::{
    Append, Barrier, CheckpointId, Cut, Entries, EntryIndex, Epoch, Fence, Follower, Inbox, Log,
    Outbox, Position, Queue, ReplicaId, Run, ToStore, Weigh,
};

/// Elements that are their own numbers, and weigh a byte each.
#[derive(Clone, Debug, PartialEq)]
struct Numbers(Range<u64>);

impl Weigh for Numbers {
    fn bytes(&self) -> usize {
        self.count() as usize
    }
}

impl Run for Numbers {
    fn count(&self) -> u64 {
        self.0.end - self.0.start
    }

    fn slice(&self, from: u64, to: u64) -> Self {
        Self(self.0.start + from..self.0.start + to)
    }
}

fn outbox(runs: &[Range<u64>]) -> Outbox<Numbers> {
    let mut outbox = Outbox::new(Queue::default());
    runs.iter().for_each(|run| outbox.push(Numbers(run.clone())));
    outbox.release(outbox.queue().end());
    outbox
}

fn connect(outbox: &mut Outbox<Numbers>, inbox: &mut Inbox<Numbers>) {
    outbox.reconnect();
    inbox.repeat();
    outbox.receive(inbox.receipt().unwrap());
}

fn drain(inbox: &mut Inbox<Numbers>) -> Vec<u64> {
    let next = || inbox.peek(CheckpointId(0)).inspect(|run| inbox.consume(run.count()));
    std::iter::from_fn(next).flat_map(|run| run.0).collect()
}

#[test]
fn a_successor_that_cuts_its_runs_elsewhere_repeats_nothing() {
    let mut inbox = Inbox::at(Position(0));
    for run in [0..3, 0..2, 2..5, 7..9, 5..6] {
        inbox.receive(Position(run.start), Numbers(run));
    }
    assert_eq!(drain(&mut inbox), [0, 1, 2, 3, 4, 5]);
}

#[test]
fn a_lost_suffix_is_sent_again_and_no_more_than_a_window_is_in_flight() {
    let (mut outbox, mut inbox) = (outbox(&[0..4, 4..8, 8..12]), Inbox::at(Position(0)));
    assert!(outbox.next(8).is_none(), "nothing is sent without credit");
    connect(&mut outbox, &mut inbox);
    let (at, first) = outbox.next(8).unwrap();
    inbox.receive(at, first);
    let _lost = outbox.next(8).unwrap();
    assert!(outbox.next(8).is_none());

    assert_eq!(drain(&mut inbox), [0, 1, 2, 3]);
    connect(&mut outbox, &mut inbox);
    std::iter::from_fn(|| outbox.next(8)).for_each(|(at, run)| inbox.receive(at, run));
    assert_eq!(drain(&mut inbox), (4..12).collect::<Vec<_>>());
}

#[test]
fn the_sender_stores_what_lies_between_the_two_cuts() {
    let id = CheckpointId(1);
    let (mut outboxes, mut inboxes) = ([outbox(&[0..2, 2..6])], [Inbox::at(Position(0))]);
    inboxes[0].receive(Position(0), Numbers(0..6));
    inboxes[0].consume(2);
    let receiver = Cut::new(id, &inboxes, &[]);
    inboxes[0].consume(4);
    assert_eq!(receiver.acknowledgeable(0, &inboxes[0], Position(6)), Position(2));

    let sender = Cut::new(id, &[], &outboxes);
    sender.raise(&mut outboxes);
    assert_eq!(outboxes[0].barrier(), Some(Barrier { checkpoint: id, position: Position(6) }));
    assert!(matches!(sender.stored(&outboxes), ToStore::Waiting));
    inboxes[0].receive_barrier(outboxes[0].barrier().unwrap());
    assert_eq!(receiver.acknowledgeable(0, &inboxes[0], Position(6)), Position(6));
    receiver.answer(0, &mut inboxes[0]);
    outboxes[0].receive(inboxes[0].receipt().unwrap());
    let ToStore::Ready(stored) = sender.stored(&outboxes) else { panic!("the answer has come") };
    assert_eq!(stored[0].runs().collect::<Vec<_>>(), [Numbers(2..6)]);
}

const B: ReplicaId = ReplicaId(2);
const C: ReplicaId = ReplicaId(3);

fn fence(epoch: u64) -> Fence {
    Fence { epoch: Epoch(epoch), ..Fence::default() }
}

fn entry(number: u64) -> Numbers {
    Numbers(number..number + 1)
}

fn shipped(log: &mut Log<Numbers>, to: ReplicaId) -> Append<Numbers> {
    let mut found = None;
    log.ship(|follower, append| found = found.take().or((follower == to).then_some(append)));
    found.unwrap()
}

#[test]
fn a_successor_replaces_only_the_uncommitted_tail_and_shuts_out_the_old_primary() {
    let mut a = Log::new(Entries::above(EntryIndex(0)), EntryIndex(0), [B, C], false);
    let (mut b, mut c) = (Follower::new(fence(1), false), Follower::new(fence(1), false));
    a.append(entry(1));
    let first = shipped(&mut a, B);
    assert!(b.accept(fence(1), first.clone()) && c.accept(fence(1), first));
    a.hold(B, EntryIndex(1));
    assert_eq!(a.commit(), EntryIndex(0), "one follower is not all of them");
    a.hold(C, EntryIndex(1));
    assert_eq!(a.commit(), EntryIndex(1));

    // Entry 2 reaches C alone, and B takes over.
    a.append(entry(2));
    let late = shipped(&mut a, C);
    assert!(c.accept(fence(1), late.clone()));
    let mut b = b.promote([C], false);
    assert!(!b.is_fenced());
    b.append(entry(20));
    assert!(c.accept(fence(2), shipped(&mut b, C)));
    assert!(!c.accept(fence(1), late));
    b.hold(C, c.held().unwrap().1);
    assert!(b.is_fenced() && c.accept(fence(2), shipped(&mut b, C)));
    assert_eq!(
        [1, 2].map(|index| c.committed(EntryIndex(index)).cloned()),
        [1, 20].map(|it| Some(entry(it)))
    );
}

#[test]
fn a_barrier_that_came_before_the_receiver_knew_its_sender_is_repeated() {
    let (mut outboxes, mut inbox) =
        ([Outbox::<Numbers>::new(Queue::default())], Inbox::<Numbers>::at(Position(0)));
    Cut::new(CheckpointId(1), &[], &outboxes).raise(&mut outboxes);
    let [outbox] = &mut outboxes;
    assert!(outbox.greet() && !outbox.greet());
    let receipt = inbox.receipt().unwrap();
    outbox.receive(receipt);
    assert!(outbox.greet() && outbox.barrier().is_some());
    outbox.receive(receipt);
    assert!(!outbox.greet());
}
