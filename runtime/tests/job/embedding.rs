//! Building a job, and living inside an application.

use standfast::{
    Config, ErrorKind, IterSource, Job, Mode, Output, SendErrorKind, Watermarks, Window, block_on,
};

use crate::support::*;

async fn finish(job: Job, output: Output<Link>) {
    let running = job.start(Config::new()).await.unwrap();
    assert_eq!(output.into_vec().await.unwrap(), expected_chain(0..500));
    assert_eq!(running.wait().await.unwrap().records_out, 500);
}

fn small_job() -> impl Future<Output = ()> {
    let job = Job::new("small");
    let output = chain(job.source("numbers", IterSource::new(0..500))).output("links");
    finish(job, output)
}

#[tokio::test(flavor = "multi_thread")]
async fn two_jobs_run_side_by_side_inside_tokio() {
    let (spawned, ()) = tokio::join!(tokio::spawn(small_job()), small_job());
    spawned.unwrap();
}

#[test]
fn a_job_runs_inside_an_actix_system() {
    actix_rt::System::new().block_on(small_job());
}

#[test]
fn a_job_runs_without_any_runtime() {
    block_on(small_job());
}

async fn diamond(config: Config) -> Vec<u64> {
    let job = Job::new("diamond");
    let numbers = job.source("numbers", IterSource::new(0..300u64));
    let evens = numbers.clone().filter(|n| n % 2 == 0).map(|n| n * 10);
    let twice = numbers.rebalance("spread").flat_map(|n| [n, n]);
    let output = evens.merge(twice).filter_map(|n| n.checked_sub(1)).output("all");
    let _running = job.start(config.parallelism(3)).await.unwrap();
    sorted(output.into_vec().await.unwrap())
}

#[tokio::test]
async fn fan_out_rebalance_and_merge_give_the_same_fused_or_not() {
    let evens = (0..300).step_by(2).map(|n| n * 10);
    let all = evens.chain(0..300).chain(0..300).filter_map(|n: u64| n.checked_sub(1));
    let expected = sorted(all.collect());
    assert_eq!(diamond(Config::new()).await, expected);
    assert_eq!(diamond(Config::new().fuse(false)).await, expected);
}

#[tokio::test]
async fn stateless_steps_get_actors_of_their_own_only_when_asked() {
    for (fuse, expected) in [(true, "in out"), (false, "in in.map in.filter in.map-2 out")] {
        let job = Job::new("steps");
        let (_input, numbers) = job.input::<u64>("in");
        let _output = numbers.map(|n| n).filter(|_| true).map(|n| n).output("out");
        let running = job.start(Config::new().fuse(fuse)).await.unwrap();
        let tasks = running.tasks().await.unwrap();
        assert_eq!(tasks.iter().map(|it| it.operator()).collect::<Vec<_>>().join(" "), expected);
    }
}

#[tokio::test]
async fn invalid_graphs_are_refused_by_name() {
    let refusal = async |build: fn(&Job)| {
        let job = Job::new("invalid");
        build(&job);
        let error = job.start(Config::new()).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Graph);
        error
    };
    fn numbers(job: &Job) -> standfast::Stream<u64> {
        job.source("numbers", IterSource::new([1]))
    }
    assert_says(refusal(|_| {}).await, &["no source"]);
    assert_says(refusal(|job| drop(numbers(job).map(|n| n))).await, &["numbers.map", "nowhere"]);
    assert_says(refusal(|job| numbers(job).for_each("numbers", drop)).await, &["used twice"]);
    assert_says(refusal(|job| numbers(job).for_each("a\nb", drop)).await, &["a\\nb", "control"]);
    let foreign = |job: &Job| numbers(job).merge(numbers(&Job::new("other"))).discard();
    assert_says(refusal(foreign).await, &["two jobs"]);
    let untimed = |job: &Job| {
        let windows = numbers(job).key_by(|n| *n).window(Window::tumbling(ms(1)));
        windows.aggregate("sums", |_: &mut (), _| {}).discard();
    };
    assert_says(refusal(untimed).await, &["sums", "event_time"]);
    let empty = |job: &Job| {
        let timed = numbers(job).event_time(Watermarks::ordered(), |_| Default::default());
        let windows = timed.key_by(|n| *n).window(Window::tumbling(ms(0)));
        windows.aggregate("sums", |_: &mut (), _| {}).discard();
    };
    assert_says(refusal(empty).await, &["sums", "1 ms"]);
}

#[tokio::test]
async fn handles_learn_why_a_job_did_not_start() {
    let job = Job::new("refused");
    let (input, numbers) = job.input::<u64>("in");
    let mut output = numbers.output("out");
    job.start(Config::new().parallelism(0)).await.unwrap_err();
    assert_says(output.next().await.unwrap().unwrap_err(), &["parallelism"]);
    assert!(output.next().await.is_none());
    assert_says(input.resume_at().await.unwrap_err(), &["parallelism"]);
    let refused = input.send(7).await.unwrap_err();
    assert_eq!((refused.kind(), refused.into_inner()), (SendErrorKind::Closed, 7));
}

#[tokio::test]
async fn a_push_handle_is_bounded_and_refuses_what_could_not_be_stored() {
    let job = Job::new("bounded");
    let (input, values) = job.input::<serde_json::Value>("in");
    let vault = Vault::new();
    vault.stalled.set(true);
    values.sink("vault", vault.sink());
    let limits = config(Mode::Passive).channel_bytes(1000).outbox_bytes(10_000);
    let running = job.start(limits).await.unwrap();

    let deep = (0..100).fold(serde_json::json!(0), |inner, _| serde_json::json!([inner]));
    assert_eq!(input.try_send(deep).unwrap_err().kind(), SendErrorKind::Unencodable);
    let huge = "x".repeat(17 << 20).into();
    assert_eq!(input.try_send(huge).unwrap_err().kind(), SendErrorKind::TooLarge);
    let accepted = (0..100_000).take_while(|&n| input.try_send(n.into()).is_ok()).count();
    assert!(accepted < 2000, "{accepted} records were taken");

    vault.stalled.set(false);
    for n in accepted..accepted + 2000 {
        within(input.clone().send(n.into())).await.unwrap();
    }
    input.close();
    within(running.wait()).await.unwrap();
    assert_eq!(
        vault.visible(),
        (0..accepted + 2000).map(serde_json::Value::from).collect::<Vec<_>>()
    );
}

#[tokio::test]
async fn a_wait_that_is_cancelled_leaves_the_job_running() {
    let job = Job::new("patient");
    let (input, numbers) = job.input::<u64>("in");
    let output = numbers.output("out");
    let running = job.start(Config::new()).await.unwrap();
    tokio::time::timeout(ms(5), running.wait()).await.unwrap_err();
    input.send(7).await.unwrap();
    input.close();
    assert_eq!(within(output.into_vec()).await.unwrap(), [7]);
    assert_eq!(running.wait().await, running.wait().await);
    assert_eq!(running.stop().await.unwrap().records_out, 1);
}
