//! The application's own actors on either side of a job.

use std::sync::Arc;

use actix::{Actor, AtomicResponse, Context, Handler, WrapFuture};
use parking_lot::Mutex;
use standfast::bridge::{Committed, Inlet, Push, forward};
use standfast::{Config, Job};

use crate::support::*;

struct Collector {
    links: Arc<Mutex<Vec<Link>>>,
    stalled: Flag,
}

impl Actor for Collector {
    type Context = Context<Self>;
}

impl Handler<Committed<Link>> for Collector {
    type Result = AtomicResponse<Self, ()>;

    fn handle(&mut self, Committed(link): Committed<Link>, _: &mut Context<Self>) -> Self::Result {
        self.links.lock().push(link);
        let stalled = self.stalled.clone();
        AtomicResponse::new(Box::pin(async move { stalled.cleared().await }.into_actor(self)))
    }
}

#[test]
fn actors_feed_a_job_and_receive_from_it_with_backpressure_through_failovers() {
    actix_rt::System::new().block_on(async {
        let job = Job::new("test");
        let (input, numbers) = job.input("numbers");
        let output = chain(numbers).output("links");
        let running =
            job.start(Config::new().channel_bytes(1024).outbox_bytes(8192)).await.unwrap();

        let (links, stalled, sent) = (Arc::default(), Flag::default(), Counter::default());
        stalled.set(true);
        let collector = Collector { links: Arc::clone(&links), stalled: stalled.clone() }.start();
        let feed = async {
            let inlet = Inlet::new(input).start();
            for number in 0..5000 {
                inlet.send(Push(number)).await.unwrap().unwrap();
                sent.add(1);
            }
            inlet.send(standfast::bridge::Close).await.unwrap();
        };
        let meddle = async {
            assert!(plateau(|| sent.get()).await < 5000);
            kill_each_task(&running).await;
            stalled.set(false);
        };
        let all = async { tokio::join!(forward(output, collector.recipient()), feed, meddle) };
        within(all).await.0.unwrap();
        assert_eq!(running.wait().await.unwrap().failovers, 3);
        assert_eq!(*links.lock(), expected_chain(0..5000));
    });
}
