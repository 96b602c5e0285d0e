//! loom tries every interleaving of each handoff.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::{Context, Poll, Wake};

use loom::future::block_on;
use loom::thread;

use crate::availability::Availability;
use crate::lane::{Lane, Offer, Taken};
use crate::signal::Signal;
use crate::tray::Tray;

fn send(lane: &Lane<u8>, item: u8) -> bool {
    block_on(poll_fn(|cx| match lane.offer(item, 1, Some(cx)) {
        Offer::Accepted => Poll::Ready(true),
        Offer::Closed(_) => Poll::Ready(false),
        Offer::Full(_) => Poll::Pending,
    }))
}

#[test]
fn a_full_lane_hands_over_every_item_in_order() {
    loom::model(|| {
        let lane = Arc::new(Lane::new(1));
        let writer = lane.clone();
        thread::spawn(move || {
            assert!(send(&writer, 1) && send(&writer, 2));
            writer.close();
        });
        let popped = std::iter::from_fn(|| block_on(poll_fn(|cx| lane.poll_pop(cx))));
        assert_eq!(popped.collect::<Vec<_>>(), [1, 2]);
    });
}

#[test]
fn a_release_wakes_a_writer_and_whoever_waits_for_durability() {
    loom::model(|| {
        let lane = Arc::new(Lane::new(1));
        let source = lane.clone();
        thread::spawn(move || {
            for next in 0..2 {
                let taken = block_on(poll_fn(|cx| source.poll_read(next, 1, false, cx)));
                assert_eq!(taken, Taken::Items(vec![next as u8]));
                source.release(next + 1);
            }
        });
        assert!(send(&lane, 0) && send(&lane, 1));
        assert!(block_on(poll_fn(|cx| lane.poll_released(2, cx))).is_ok());
    });
}

#[test]
fn abandoning_a_lane_wakes_a_blocked_writer() {
    loom::model(|| {
        let lane = Arc::new(Lane::new(1));
        let job = lane.clone();
        assert!(send(&lane, 0));
        thread::spawn(move || job.abandon(crate::base::error::Error));
        assert!(!send(&lane, 1));
    });
}

#[derive(Default)]
struct Woken(AtomicBool);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, SeqCst);
    }
}

fn wait_for_a_switch(poll: fn(&Availability, &mut Context<'_>) -> Poll<()>) {
    loom::model(move || {
        let switch = Availability::new();
        switch.set(false);
        let other = switch.clone();
        let setter = thread::spawn(move || other.set(true));
        // Waiting for real would end in a deadlock, on which loom aborts.
        let woken = Arc::new(Woken::default());
        let polled = poll(&switch, &mut Context::from_waker(&woken.clone().into()));
        setter.join().unwrap();
        assert!(polled.is_ready() || woken.0.load(SeqCst), "a wake-up was lost");
    });
}

#[test]
fn no_wake_up_is_lost_between_checking_availability_and_waiting_for_it() {
    wait_for_a_switch(Availability::poll_available);
}

#[test]
#[should_panic(expected = "a wake-up was lost")]
fn loom_finds_a_planted_lost_wake_up() {
    wait_for_a_switch(Availability::poll_with_lost_wake_up);
}

#[test]
fn the_signal_is_up_while_a_message_waits_and_down_once_all_are_handled() {
    loom::model(|| {
        let signal = Signal::default();
        let (mailbox, messages) = loom::sync::mpsc::channel();
        for _ in 0..2 {
            let (signal, mailbox) = (signal.clone(), mailbox.clone());
            thread::spawn(move || mailbox.send(signal.raise()).unwrap());
        }
        for _ in 0..2 {
            let raised = messages.recv().unwrap();
            assert!(signal.is_raised());
            drop(raised);
        }
        assert!(!signal.is_raised());
    });
}

#[test]
fn a_tray_wakes_its_taker_for_every_message_and_leaves_no_signal_raised() {
    loom::model(|| {
        let (tray, signal) = (Arc::new(Tray::new()), Signal::default());
        let (wake, woken) = loom::sync::mpsc::channel();
        let senders = [[1, 2], [3, 4]].map(|messages| {
            let (tray, signal, wake) = (tray.clone(), signal.clone(), wake.clone());
            thread::spawn(move || {
                for message in messages {
                    if tray.put(message, (message == 2).then_some(&signal)) {
                        wake.send(()).unwrap();
                    }
                }
            })
        });
        let mut all = Vec::new();
        while all.len() < 4 {
            let mut taken = Vec::new();
            woken.recv().unwrap();
            tray.take(&mut taken);
            all.extend(taken);
        }
        senders.into_iter().for_each(|sender| sender.join().unwrap());
        all.sort_by_key(|&message| message > 2);
        assert!(all == [1, 2, 3, 4] && !signal.is_raised());
    });
}
