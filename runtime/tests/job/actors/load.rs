//! Mail stays within its bounds, and never deadlocks.

use standfast::{Config, Emits, ErrorKind, Wait};

use super::*;

const BUDGET: u64 = 16 << 10;

fn tight() -> Config {
    Config::new().outbox_bytes(4 * BUDGET as usize).channel_bytes(1024)
}

#[tokio::test]
async fn a_full_mailbox_holds_up_only_the_requests_to_its_instance() {
    let outside = Outside::default();
    let (job, actors) = nodes(&outside);
    let _running = within(job.start(tight())).await.unwrap();
    outside.down.set(true);
    within(actors.tell(0, Do::Errand(Vec::new(), 0))).await.unwrap();
    let mut told = 0;
    let mut waiting = loop {
        let mut telling = actors.tell(0, Do::Note(told)).timeout(HOUR);
        // One that is asked later, and answered, shows that the first has been set aside.
        let polled = futures::future::poll_immediate(&mut telling).await;
        within(actors.ask(1, Do::Note(told))).await.unwrap().unwrap();
        if polled.is_none() && futures::future::poll_immediate(&mut telling).await.is_none() {
            break telling;
        }
        told += 1;
        assert!(told < 100, "the mailbox has no bound");
    };
    outside.down.set(false);
    within(&mut waiting).await.unwrap();
    within(actors.idle()).await.unwrap();
    assert_eq!(notes(&actors, 0).await, Vec::from_iter(0..=told));
}

#[tokio::test]
async fn a_source_waits_while_the_mail_that_it_causes_piles_up_elsewhere() {
    let (job, outside, tap) = (Job::new("test"), Outside::default(), Tap::default());
    job.share(outside.clone());
    let stream = job.source("numbers", tap.clone()).map(|n| (1, Do::Tell(0, n as u32))).keyed();
    let actors = job.actor::<Node>("nodes").takes(stream).add();
    let running = within(job.start(tight().parallelism(2))).await.unwrap();
    outside.down.set(true);
    within(actors.tell(0, Do::Errand(Vec::new(), 0))).await.unwrap();
    tap.open_to(3000);
    until(|| running.snapshot().tasks.iter().any(|task| task.waits_for == Some(Wait::Mail))).await;
    assert!(plateau(|| tap.read.get()).await < 3000);
    let held: u64 = running
        .snapshot()
        .tasks
        .iter()
        .filter_map(|task| Some(task.actors.as_ref()?.mailbox_bytes))
        .sum();
    assert!((BUDGET..4 * BUDGET).contains(&held), "{held}");
    assert_eq!(within(actors.cancel(0)).await, Ok(true), "a cancel does not wait");
    within(actors.watch(0).next()).await.unwrap();
    until(|| tap.read.get() == 3000).await;
    let mut watch = actors.watch(0);
    while within(watch.next()).await.unwrap().unwrap_or_default().notes.len() < 3000 {}
    assert_eq!(notes(&actors, 0).await, Vec::from_iter(0..3000));
}

#[tokio::test]
async fn a_source_waits_while_too_many_handlers_wait_for_an_outage() {
    let (job, outside, tap) = (Job::new("test"), Outside::default(), Tap::default());
    job.share(outside.clone());
    let errands = job.source("numbers", tap.clone()).map(|n| (n as u32, Do::Errand(Vec::new(), 0)));
    job.actor::<Node>("nodes").takes(errands.keyed()).add();
    let running = within(job.start(tight())).await.unwrap();
    outside.down.set(true);
    tap.open_to(5000);
    until(|| running.snapshot().health.notes.concat().contains("too many waiting handlers")).await;
    assert!(plateau(|| outside.begun.get()).await < 1000);
    outside.down.set(false);
    until(|| outside.begun.get() == 5000).await;
}

/// Its timer is always due again by the time that its handler ends.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Hurried(u32);

impl Actor for Hurried {
    type Key = ();
}

impl Handles<bool> for Hurried {
    type Answer = u32;

    async fn handle(&mut self, is_tick: bool, cx: &Cx<Self>) -> u32 {
        if is_tick {
            cx.set_timer("tick", When::After(ms(1)), true);
            std::thread::sleep(ms(3));
            self.0 += 1;
        }
        self.0
    }
}

#[tokio::test]
async fn timers_that_are_never_done_leave_room_for_requests() {
    for mode in [standfast::Mode::Passive, standfast::Mode::Active] {
        let job = Job::new("test");
        let hurried = job.actor::<Hurried>("hurried").handles::<bool>().add();
        let _running = within(job.start(config(mode))).await.unwrap();
        within(hurried.tell((), true)).await.unwrap();
        while within(hurried.ask((), false)).await.unwrap() < 20 {}
    }
}

/// The first emits into a stream, which feeds the second, which tells the first.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Relay<const IS_FIRST: bool>(u32);

impl<const IS_FIRST: bool> Actor for Relay<IS_FIRST> {
    type Key = u32;
}

impl Emits for Relay<true> {
    type Record = (u32, u32);
}

impl Handles<u32> for Relay<true> {
    type Answer = ();

    async fn handle(&mut self, left: u32, cx: &Cx<Self>) {
        self.0 += 1;
        for _ in (0..2).filter(|_| left > 0) {
            cx.emit((0, left - 1));
        }
    }
}

impl Handles<u32> for Relay<false> {
    type Answer = ();

    async fn handle(&mut self, left: u32, cx: &Cx<Self>) {
        cx.tell(&Relay::<true>::at(0), left);
    }
}

#[tokio::test]
async fn a_circle_through_a_stream_goes_on_though_every_channel_is_full() {
    let job = Job::new("test");
    let (first, stream) = job.actor::<Relay<true>>("first").handles::<u32>().add_with_stream();
    job.actor::<Relay<false>>("second").takes(stream.keyed()).add();
    let _running = within(job.start(tight())).await.unwrap();
    within(first.tell(0, 11u32)).await.unwrap();
    let mut watch = first.watch(0);
    while within(watch.next()).await.unwrap().unwrap_or_default().0 < (1 << 12) - 1 {}
}

#[tokio::test]
async fn handlers_that_multiply_mail_without_end_fail_the_job_by_name() {
    let (job, actors) = nodes(&Outside::default());
    let running = within(job.start(tight())).await.unwrap();
    let _ = within(actors.tell(0, Do::Multiply)).await;
    let error = within(running.wait()).await.unwrap_err();
    assert_eq!((error.kind(), error.operator()), (ErrorKind::Operator, Some("nodes")));
    assert_says(error, &["multiply messages without end", "1.0 MiB"]);
}
