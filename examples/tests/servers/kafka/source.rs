//! What a source reads, from where, and what it refuses.

use std::time::Duration;

use rdkafka::admin::{AdminOptions, NewPartitions};
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::producer::{FutureRecord, Producer};
use rdkafka::{Offset, TopicPartitionList};
use standfast::format::Json;
use standfast::{
    Commit, Config, Data, Job, KafkaSource, KafkaStart, Output, Running, Timestamp, Watermarks,
    Window,
};

use super::brokers::{Brokers, CALL_TIMEOUT, send};
use crate::support::*;

fn job<T: Data>(source: KafkaSource<T>) -> (Job, Output<T>) {
    let job = Job::new("test");
    let output = job.source("in", source.discover_every(Duration::from_millis(100))).output("out");
    (job, output)
}

async fn start<T: Data>(source: KafkaSource<T>, config: Config) -> (Running, Output<T>) {
    let (job, output) = job(source);
    (within(job.start(config)).await.unwrap(), output)
}

/// All that is there now.
pub async fn backfill<T: Data>(source: KafkaSource<T>) -> Vec<T> {
    let (running, output) = start(source.stop_at_end(), Config::new()).await;
    within(async { tokio::try_join!(output.into_vec(), running.wait()) }).await.unwrap().0
}

async fn next_sorted(output: &mut Output<u32>, count: usize) -> Vec<u32> {
    let mut found = Vec::new();
    while found.len() < count {
        found.push(within(output.next()).await.unwrap().unwrap());
    }
    found.sort();
    found
}

fn stored(scratch: &Scratch) -> Config {
    Config::new().store(scratch.path("store")).commit(Commit::Replicated)
}

#[tokio::test]
async fn all_four_codecs_are_read_and_aborted_transactions_are_not() {
    let brokers = Brokers::shared();
    let topic = brokers.topic(1).await;
    for (codec, first) in ["gzip", "snappy", "lz4", "zstd"].into_iter().zip((0..).step_by(200)) {
        let producer =
            brokers.producer(&[("compression.type", codec), ("transactional.id", &topic)]);
        producer.init_transactions(CALL_TIMEOUT).unwrap();
        for commits in [true, false] {
            producer.begin_transaction().unwrap();
            // librdkafka compresses only what that makes smaller.
            send(&producer, &topic, 0, (first..first + 200).map(|it| format!("{it:<100}"))).await;
            if commits {
                producer.commit_transaction(CALL_TIMEOUT)
            } else {
                producer.abort_transaction(CALL_TIMEOUT)
            }
            .unwrap();
        }
    }
    assert_eq!(backfill(brokers.kafka.source::<u32>(&topic)).await, Vec::from_iter(0..800));
}

#[tokio::test]
async fn a_compacted_topic_is_read_on_and_tombstones_are_no_poison() {
    let (brokers, scratch, topic) = (Brokers::shared(), Scratch::new(), "compacted");
    let settings = [("cleanup.policy", "compact"), ("min.cleanable.dirty.ratio", "0")];
    brokers.create(topic, 1, &settings).await;
    let producer = brokers.producer(&[]);
    let put = async |key: &str, payload: Option<&str>| {
        producer
            .send(FutureRecord { payload, ..FutureRecord::to(topic).key(key) }, CALL_TIMEOUT)
            .await
            .unwrap();
    };
    for (key, value) in [("kept", Some("1")), ("gone", Some("2")), ("gone", None), ("a", Some("3"))]
    {
        put(key, value).await;
    }
    assert_eq!(
        backfill(brokers.kafka.source::<Option<u32>>(topic)).await,
        [Some(1), Some(2), None, Some(3)]
    );
    let whole = backfill(brokers.kafka.messages::<u32>(topic, Json)).await;
    assert_eq!(
        (whole[2].key.as_deref(), whole[2].value, whole[2].offset),
        (Some(&b"gone"[..]), None, 2)
    );
    let (running, mut output) = start(brokers.kafka.source(topic), stored(&scratch)).await;
    assert_eq!(next_sorted(&mut output, 3).await, [1, 2, 3]);
    running.stop().await.unwrap();

    // The last message that was read goes, and so does the next.
    brokers.configure("--topic compacted --add-config segment.ms=50");
    for value in ["4", "5"] {
        put("a", Some(value)).await;
    }
    soon(async || {
        tokio::time::sleep(Duration::from_millis(100)).await;
        put("filler", None).await;
        brokers.messages(topic).iter().all(|it| ![3, 4].contains(&rdkafka::Message::offset(it)))
    })
    .await;
    let (_running, mut output) = start(brokers.kafka.source(topic), stored(&scratch)).await;
    assert_eq!(next_sorted(&mut output, 1).await, [5]);
}

#[tokio::test]
async fn partitions_and_matching_topics_that_come_later_are_read_from_their_beginning() {
    let (brokers, scratch) = (Brokers::shared(), Scratch::new());
    for topic in ["grows-a", "grows-b", "grows-not-this"] {
        brokers.create(topic, 1, &[]).await;
        brokers.produce(topic, 0, [999]).await;
    }
    let grow = async |count: usize| {
        let more = NewPartitions::new("grows-a", count);
        brokers
            .admin
            .create_partitions([&more], &AdminOptions::new())
            .await
            .unwrap()
            .remove(0)
            .unwrap();
        let topic = format!("grows-{count}");
        brokers.create(&topic, 1, &[]).await;
        let first = 100 * count as u32;
        let places = [
            ("grows-a", 0),
            ("grows-a", count as i32 - 1),
            ("grows-b", 0),
            (&topic, 0),
            ("grows-not-this", 0),
        ];
        for ((topic, partition), first) in places.into_iter().zip((first..).step_by(10)) {
            brokers.produce(topic, partition, first..first + 10).await;
        }
        Vec::from_iter(first..first + 40)
    };
    let source =
        || brokers.kafka.source::<u32>("grows-.").as_pattern().start_from(KafkaStart::Latest);
    let (running, mut output) =
        start(source(), stored(&scratch).parallelism(4).checkpoint_interval(10 * CALL_TIMEOUT))
            .await;
    soon(async || running.report().checkpoints > 0).await;
    let expected = grow(2).await;
    kill_each_task(&running).await;
    assert_eq!(next_sorted(&mut output, 40).await, expected);
    running.stop().await.unwrap();

    let expected = grow(3).await;
    let (running, mut output) = start(source(), stored(&scratch).parallelism(3)).await;
    assert_eq!(next_sorted(&mut output, 40).await, expected);
    assert_eq!(running.stop().await.unwrap().records_in, 80);
    let mut listed = backfill(brokers.kafka.source::<u32>("grows-2").and_topic("grows-3")).await;
    listed.sort();
    assert_eq!(listed, Vec::from_iter((230..240).chain(330..340)));
}

#[tokio::test]
async fn it_starts_at_a_time_or_a_groups_offsets_and_a_backfill_keeps_its_end() {
    let (brokers, scratch) = (Brokers::shared(), Scratch::new());
    let (topic, producer, epoch) =
        (brokers.topic(2).await, brokers.producer(&[]), 1_790_000_000_000);
    for number in 0..10 {
        let text = number.to_string();
        let record =
            FutureRecord::<(), _>::to(&topic).payload(&text).partition(i32::from(number > 2));
        producer.send(record.timestamp(epoch + number), CALL_TIMEOUT).await.unwrap();
    }
    let from = |start| brokers.kafka.source::<u32>(&topic).start_from(start);
    assert_eq!(
        backfill(from(KafkaStart::Time(Timestamp::from_millis(epoch + 7)))).await,
        [7, 8, 9]
    );
    assert!(backfill(from(KafkaStart::Latest)).await.is_empty());
    let refused =
        failure_of(job(from(KafkaStart::Group("mistyped".into()))).0, Config::new()).await;
    assert!(refused.contains("the group `mistyped` has no offsets"), "{refused}");

    // The second run has the same end, though there is more by then.
    for expected in [10, 0] {
        let source = from(KafkaStart::Earliest).stop_at_end().commit_to_group(&topic);
        let (running, output) = start(source, stored(&scratch)).await;
        assert_eq!(within(output.into_vec()).await.unwrap().len(), expected);
        running.wait().await.unwrap();
        brokers.produce(&topic, 0, [100 + expected]).await;
    }
    let group: BaseConsumer = brokers.client().set("group.id", &topic).create().unwrap();
    let committed = || {
        let mut both = TopicPartitionList::new();
        both.add_partition_range(&topic, 0, 1);
        Vec::from_iter(
            group
                .committed_offsets(both, CALL_TIMEOUT)
                .unwrap()
                .elements()
                .iter()
                .map(|it| it.offset()),
        )
    };
    assert_eq!(committed(), [Offset::Offset(3), Offset::Offset(7)]);
    let described = brokers
        .tool(
            "org.apache.kafka.tools.consumer.group.ConsumerGroupCommand",
            &format!("--describe --group {topic}"),
        )
        .output();
    let rows = succeeded(described.unwrap());
    assert!(
        rows.lines().any(|row| row.split_whitespace().skip(2).take(4).eq(["0", "3", "5", "2"])),
        "{rows}"
    );
    assert_eq!(backfill(from(KafkaStart::Group(topic.clone()))).await, [110, 100]);
}

#[tokio::test]
async fn lag_is_a_metric() {
    let (brokers, monitor) = (Brokers::shared(), format!("127.0.0.1:{}", free_port()));
    let topic = brokers.topic(1).await;
    brokers.produce(&topic, 0, 0..20_000).await;
    let config = Config::new().channel_bytes(256).outbox_bytes(1024).monitor(&monitor);
    let (running, mut output) = start(brokers.kafka.source::<u32>(&topic), config).await;
    let (lag, mut read) = (|| running.snapshot().tasks[0].source_lag, 0);
    soon(async || {
        read += next_sorted(&mut output, 5).await.len();
        lag().is_some()
    })
    .await;
    assert!(lag().is_some_and(|lag| (1..=20_000).contains(&lag)));
    next_sorted(&mut output, 20_000 - read).await;
    soon(async || lag() == Some(0)).await;
    let metrics = get(&monitor, "/metrics").unwrap().1;
    assert!(
        metrics
            .lines()
            .any(|it| it.starts_with("standfast_task_source_lag_records{") && it.ends_with("} 0"))
    );
}

/// Takes each message for a time, and counts those of every 100 ms.
fn windowed_count(brokers: &Brokers, topic: &str, watermarks: Watermarks) -> (Job, Output<u32>) {
    let (job, source) = (Job::new("test"), brokers.kafka.source::<i64>(topic));
    let counts = job
        .source("in", source.event_time(watermarks, |&it| Timestamp::from_millis(it)))
        .key_by(|_| 0u8)
        .window(Window::tumbling(Duration::from_millis(100)))
        .aggregate("count", |count: &mut u32, _| *count += 1)
        .map(|it| it.value)
        .output("out");
    (job, counts)
}

#[tokio::test]
async fn each_partition_has_its_own_watermark_and_a_task_without_one_holds_nothing_back() {
    let brokers = Brokers::shared();
    for parallelism in [1, 3] {
        let topic = brokers.topic(2).await;
        brokers.produce(&topic, 0, 0..1000).await;
        let (job, mut counts) = windowed_count(&brokers, &topic, Watermarks::ordered());
        let running = job.start(Config::new().parallelism(parallelism)).await.unwrap();
        soon(async || running.report().records_in == 1000).await;
        kill_each_task(&running).await;
        brokers.produce(&topic, 1, 0..1000).await;
        for _ in 0..9 {
            assert_eq!(within(counts.next()).await, Some(Ok(200)));
        }
        assert_eq!(running.stop().await.unwrap().late, 0);
    }
}

#[tokio::test]
async fn a_silent_partition_stops_holding_windows_back() {
    let brokers = Brokers::shared();
    let topic = brokers.topic(2).await;
    brokers.produce(&topic, 0, 0..150).await;
    let watermarks = Watermarks::ordered().idle_after(Duration::from_millis(200));
    let (job, mut counts) = windowed_count(&brokers, &topic, watermarks);
    let _running = job.start(Config::new()).await.unwrap();
    assert_eq!(within(counts.next()).await, Some(Ok(100)));
}

#[tokio::test]
async fn offsets_that_expired_unread_are_an_error_with_their_number() {
    let (brokers, scratch) = (Brokers::shared(), Scratch::new());
    let topic = brokers.topic(1).await;
    brokers.produce(&topic, 0, [0]).await;
    let (running, mut output) = start(brokers.kafka.source(&topic), stored(&scratch)).await;
    assert_eq!(next_sorted(&mut output, 1).await, [0]);
    running.stop().await.unwrap();

    brokers.produce(&topic, 0, 1..30).await;
    let mut before = TopicPartitionList::new();
    before.add_partition_offset(&topic, 0, Offset::Offset(20)).unwrap();
    brokers.admin.delete_records(&before, &AdminOptions::new()).await.unwrap();
    let refused = failure_of(job(brokers.kafka.source::<u32>(&topic)).0, stored(&scratch)).await;
    assert!(refused.contains("19 messages of partition 0"), "{refused}");
    let (_running, mut output) =
        start(brokers.kafka.source(&topic).skip_gaps(), stored(&scratch)).await;
    assert_eq!(next_sorted(&mut output, 1).await, [20]);
}

#[tokio::test]
async fn a_topic_that_is_made_again_or_another_that_is_named_is_refused() {
    let brokers = Brokers::shared();
    let other = brokers.topic(1).await;
    brokers.produce(&other, 0, 0..20).await;
    for is_running in [false, true] {
        let (scratch, topic) = (Scratch::new(), brokers.topic(1).await);
        let config = || {
            stored(&scratch)
                .commit(Commit::Checkpoint)
                .checkpoint_interval(Duration::from_millis(50))
        };
        brokers.produce(&topic, 0, 0..10).await;
        let (running, mut output) = start(brokers.kafka.source(&topic), config()).await;
        next_sorted(&mut output, 10).await;
        if !is_running {
            running.request_stop();
            running.wait().await.unwrap();
            let refused = failure_of(job(brokers.kafka.source::<u32>(&other)).0, config()).await;
            assert!(
                refused.contains(&format!("has read `{topic}`, which is gone or no longer named")),
                "{refused}"
            );
        }
        brokers.delete(&topic).await;
        brokers.create(&topic, 1, &[]).await;
        brokers.produce(&topic, 0, 0..20).await;
        let refused = match is_running {
            true => within(output.next()).await.unwrap().unwrap_err().to_string(),
            false => failure_of(job(brokers.kafka.source::<u32>(&topic)).0, config()).await,
        };
        assert!(refused.contains("another topic of the same name"), "{refused}");
    }
}

#[tokio::test]
async fn partitions_move_between_the_tasks_of_a_running_source() {
    let (brokers, scratch) = (Brokers::shared(), Scratch::new());
    let (topic, producer) = (brokers.topic(4).await, brokers.producer(&[]));
    let (running, mut output) = start(brokers.kafka.source::<u32>(&topic), stored(&scratch)).await;
    for (first, parallelism) in (0..).step_by(400).zip([3, 2, 4]) {
        let sending = async {
            for partition in 0..4 {
                let numbers = (first + partition * 100..).take(100);
                send(&producer, &topic, partition as i32, numbers.map(|it: u32| it.to_string()))
                    .await;
            }
        };
        let change = within(running.reconfigure(stored(&scratch).parallelism(parallelism)));
        let (changed, (), found) = tokio::join!(change, sending, next_sorted(&mut output, 400));
        assert!(changed.is_ok() && found.into_iter().eq(first..first + 400), "{changed:?}");
        assert_eq!(
            running.tasks().await.unwrap().iter().filter(|it| it.operator() == "in").count(),
            parallelism
        );
    }
}

#[tokio::test]
async fn a_matching_topic_that_may_not_be_described_for_a_while_is_not_read_again() {
    let (brokers, scratch) = (Brokers::shared(), Scratch::new());
    let (hidden, other) = (brokers.topic(1).await, brokers.topic(1).await);
    let source = || brokers.kafka.source(&format!("{hidden}|{other}")).as_pattern().skip_gaps();
    let is_described = || {
        brokers
            .admin
            .inner()
            .fetch_metadata(None, CALL_TIMEOUT)
            .unwrap()
            .topics()
            .iter()
            .any(|it| it.name() == hidden)
    };
    for (topic, number, change) in
        [(&hidden, 1, "--add"), (&other, 2, "--remove --force"), (&hidden, 3, "")]
    {
        brokers.produce(topic, 0, [number]).await;
        let (running, mut output) = start(source(), stored(&scratch)).await;
        assert_eq!(next_sorted(&mut output, 1).await, [number]);
        running.request_stop();
        assert!(within(output.into_vec()).await.unwrap().is_empty());
        running.wait().await.unwrap();
        if !change.is_empty() {
            let rule = format!(
                "{change} --deny-principal User:ANONYMOUS --operation All --topic {hidden}"
            );
            succeeded(brokers.tool("org.apache.kafka.tools.AclCommand", &rule).output().unwrap());
            until(|| is_described() == (number == 2));
        }
    }
}

#[tokio::test]
async fn a_bit_that_flips_on_the_brokers_disk_is_noticed() {
    use std::os::unix::fs::FileExt;
    let brokers = Brokers::shared();
    let topic = brokers.topic(1).await;
    brokers.produce(&topic, 0, [1_111_111]).await;
    let log = brokers.scratch.path(&format!("1/data/{topic}-0/{:020}.log", 0));
    let at = std::fs::read(&log).unwrap().windows(7).position(|it| it == b"1111111").unwrap();
    std::fs::File::options().write(true).open(log).unwrap().write_at(b"3", at as u64).unwrap();
    let (job, output) = job(brokers.kafka.source::<u32>(&topic).stop_at_end());
    let error = failure_of(job, Config::new()).await;
    assert!(error.contains("fails its CRC"), "{error}");
    assert!(within(output.into_vec()).await.is_err());
}
