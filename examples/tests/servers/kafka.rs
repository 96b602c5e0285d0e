//! Kafka, on librdkafka's mock cluster, or with `KAFKA_BROKERS` set on a real one.
//!
//! The mock shows aborted messages, and fences nobody. So what needs those is tried only on a real
//! broker, and what needs a broker to misbehave only on the mock.

use std::collections::BTreeMap;
use std::time::Duration;

use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, TopicReplication};
use rdkafka::client::DefaultClientContext;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::KafkaError;
use rdkafka::mocking::MockCluster;
use rdkafka::producer::{DefaultProducerContext, FutureProducer, FutureRecord};
use rdkafka::types::{RDKafkaApiKey, RDKafkaRespErr};
use rdkafka::{ClientConfig, Message, Offset, TopicPartitionList};
use standfast::{Commit, Config, Event, Job, Kafka, Mode, Output, Timestamp, Watermarks, Window};
use standfast_examples::ledger::{self, Payment};

use crate::support::*;

struct Brokers {
    mock: Option<MockCluster<'static, DefaultProducerContext>>,
    client: ClientConfig,
    kafka: Kafka,
}

impl Brokers {
    fn at(address: String, mock: Option<MockCluster<'static, DefaultProducerContext>>) -> Self {
        let client = ClientConfig::new().set("bootstrap.servers", &address).clone();
        Self { mock, client, kafka: Kafka::new(&address).set("fetch.wait.max.ms", "10") }
    }

    fn mock() -> Self {
        let mock = MockCluster::new(1).unwrap();
        Self::at(mock.bootstrap_servers(), Some(mock))
    }

    fn any() -> Self {
        std::env::var("KAFKA_BROKERS")
            .map_or_else(|_| Self::mock(), |address| Self::at(address, None))
    }

    /// A new topic, and its progress topic.
    async fn topic(&self, partitions: i32) -> String {
        let name = format!("standfast-test-{:x}", fastrand::u64(..));
        for (topic, partitions) in [(&name, partitions), (&format!("{name}.standfast"), 1)] {
            if let Some(mock) = &self.mock {
                mock.create_topic(topic, partitions, 1).unwrap();
                continue;
            }
            let admin: AdminClient<DefaultClientContext> = self.client.create().unwrap();
            let topic = NewTopic::new(topic, partitions, TopicReplication::Fixed(1));
            admin.create_topics([&topic], &AdminOptions::new()).await.unwrap().remove(0).unwrap();
        }
        name
    }

    async fn produce(
        &self,
        topic: &str,
        partition: i32,
        values: impl IntoIterator<Item = impl ToString>,
    ) {
        let producer: FutureProducer =
            self.client.clone().set("enable.idempotence", "true").create().unwrap();
        let send = |value: String| {
            let record = FutureRecord::<(), _>::to(topic).partition(partition).payload(&value);
            producer.send_result(record).map_err(|(error, _)| error).unwrap()
        };
        let sent: Vec<_> = values.into_iter().map(|value| send(value.to_string())).collect();
        assert!(futures::future::try_join_all(sent).await.unwrap().iter().all(Result::is_ok));
    }

    /// What is committed in a topic of so many partitions.
    fn values(&self, topic: &str, partitions: i32) -> Vec<String> {
        let mut config = self.client.clone();
        config
            .set("group.id", "test")
            .set("enable.partition.eof", "true")
            .set("enable.auto.commit", "false");
        let consumer: BaseConsumer = config.set("fetch.wait.max.ms", "10").create().unwrap();
        let mut all = TopicPartitionList::new();
        all.add_partition_range(topic, 0, partitions - 1);
        all.set_all_offsets(Offset::Beginning).unwrap();
        consumer.assign(&all).unwrap();
        let (mut values, mut ended) = (Vec::new(), std::collections::BTreeSet::new());
        while ended.len() < partitions as usize {
            match consumer.poll(Duration::from_secs(60)).unwrap() {
                Err(KafkaError::PartitionEOF(partition)) => ended.extend([partition]),
                message => {
                    values.push(message.unwrap().payload_view::<str>().unwrap().unwrap().to_owned())
                }
            }
        }
        values
    }
}

#[tokio::test]
async fn source_and_sink_conform() {
    let brokers = Brokers::any();
    let (topic, records) = (brokers.topic(1).await, (0..20).collect::<Vec<u32>>());
    let visible = async || brokers.values(&topic, 1).iter().map(|it| it.parse().unwrap()).collect();
    standfast_chaos::check_sink(brokers.kafka.sink(&topic), &records, visible).await.unwrap();
    standfast_chaos::check_source(brokers.kafka.source(&topic), &records).await.unwrap();
}

#[tokio::test]
async fn from_topic_to_topic_is_exact_through_failovers_restores_and_rescaling() {
    let (brokers, scratch) = (Brokers::any(), Scratch::with_payments(800));
    let (input, output) = (brokers.topic(3).await, brokers.topic(2).await);
    for (life, parallelism) in [1, 4, 2, 3].into_iter().enumerate() {
        let job = Job::new("ledger");
        let postings = ledger::post(job.source("in", brokers.kafka.source::<Payment>(&input)));
        postings
            .sink("out", brokers.kafka.sink(&output).key(|it: &ledger::Posting| it.branch.clone()));
        let config = Config::new()
            .store(scratch.path("store"))
            .parallelism(parallelism)
            .mode(Mode::ALL[life]);
        let running =
            job.start(config.checkpoint_interval(Duration::from_millis(100))).await.unwrap();
        for partition in 0..3 {
            let payments = scratch.read(&format!("{partition}.jsonl"));
            brokers.produce(&input, partition, payments.lines().skip(life * 200).take(200)).await;
        }
        // The mock would show a transaction that a kill cut short, so there the kills come between.
        if brokers.mock.is_some() {
            soon(async || brokers.values(&output, 2).len() >= (life + 1) * 600).await;
            within(running.checkpoint()).await.unwrap();
        }
        kill_each_task(&running).await;
        soon(async || brokers.values(&output, 2).len() >= (life + 1) * 600).await;
        assert!(running.report().failovers >= 4);
    }
    scratch.write("rows", brokers.values(&output, 2).join("\n"));
    scratch.check_ledger("rows");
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
    let brokers = Brokers::any();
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
    let brokers = Brokers::any();
    let topic = brokers.topic(2).await;
    brokers.produce(&topic, 0, 0..150).await;
    let watermarks = Watermarks::ordered().idle_after(Duration::from_millis(200));
    let (job, mut counts) = windowed_count(&brokers, &topic, watermarks);
    let _running = job.start(Config::new()).await.unwrap();
    assert_eq!(within(counts.next()).await, Some(Ok(100)));
}

/// The mock cannot add a partition to a topic. It can replace a cluster by one with more.
#[tokio::test]
async fn a_partition_that_is_new_after_a_restore_is_read_from_its_start() {
    let scratch = Scratch::new();
    let mut read = BTreeMap::new();
    for partitions in [1, 2] {
        let brokers = Brokers::mock();
        brokers.mock.as_ref().unwrap().create_topic("grows", partitions, 1).unwrap();
        for partition in 0..partitions {
            brokers.produce("grows", partition, (0..10).map(|n| 100 * partition + n)).await;
        }
        let job = Job::new("test");
        let source = brokers.kafka.source::<i32>("grows").discover_every(Duration::from_millis(20));
        let mut output = job.source("in", source).output("out");
        let running = job
            .start(Config::new().store(scratch.path("store")).commit(Commit::Replicated))
            .await
            .unwrap();
        for _ in 0..10 {
            *read.entry(within(output.next()).await.unwrap().unwrap()).or_insert(0) += 1;
        }
        running.stop().await.unwrap();
        assert_eq!(output.next().await, None);
    }
    assert!(read.into_iter().eq((0..10).chain(100..110).map(|n| (n, 1))));
}

#[tokio::test]
async fn case_22_offsets_that_expired_unread_are_an_error_with_their_number() {
    let (brokers, scratch) = (Brokers::mock(), Scratch::new());
    let topic = brokers.topic(1).await;
    let config = Config::new().store(scratch.path("store")).commit(Commit::Replicated);
    let job = |source| {
        let job = Job::new("test");
        let output = job.source("in", source).map(|it: String| it.trim().to_owned()).output("out");
        (job, output)
    };
    brokers.produce(&topic, 0, ["\"0\""]).await;
    let (first, mut output) = job(brokers.kafka.source(&topic));
    let running = first.start(config.clone()).await.unwrap();
    assert_eq!(within(output.next()).await, Some(Ok("0".into())));
    running.stop().await.unwrap();

    // The mock keeps about 5 MB of a partition.
    brokers.produce(&topic, 0, (1..30).map(|n| format!("\"{n}{}\"", " ".repeat(500_000)))).await;
    let oldest: u32 = brokers.values(&topic, 1)[0].trim_matches(['"', ' ']).parse().unwrap();
    let refused = failure_of(job(brokers.kafka.source(&topic)).0, config.clone()).await;
    assert!(refused.contains(&format!("{} messages of partition 0", oldest - 1)), "{refused}");
    let (skipping, mut output) = job(brokers.kafka.source(&topic).skip_gaps());
    let _running = skipping.start(config).await.unwrap();
    assert_eq!(within(output.next()).await, Some(Ok(oldest.to_string())));
}

#[tokio::test]
async fn a_commit_that_is_applied_and_reports_an_error_is_not_repeated_and_brokers_may_go_down() {
    let brokers = Brokers::mock();
    let (input, output, mock) =
        (brokers.topic(1).await, brokers.topic(1).await, brokers.mock.as_ref().unwrap());
    let job = Job::new("test");
    job.source("in", brokers.kafka.source::<u32>(&input)).sink("out", brokers.kafka.sink(&output));
    let running = job.start(Config::new()).await.unwrap();
    let mut events = running.events();
    // The mock shows a transaction's messages whatever becomes of it, as if it had been committed.
    mock.request_errors(
        RDKafkaApiKey::EndTxn,
        &[RDKafkaRespErr::RD_KAFKA_RESP_ERR_PRODUCER_FENCED],
    );
    brokers.produce(&input, 0, 0..10).await;
    while !matches!(within(events.next()).await.unwrap(), Event::Retrying { .. }) {}
    mock.broker_down(1).unwrap();
    tokio::time::sleep(Duration::from_millis(300)).await;
    mock.broker_up(1).unwrap();
    brokers.produce(&input, 0, 10..20).await;
    soon(async || brokers.values(&output, 1).last().is_some_and(|last| last == "19")).await;
    assert!(brokers.values(&output, 1).into_iter().eq((0..20).map(|n| n.to_string())));
}

#[tokio::test]
async fn an_old_copy_of_the_store_is_refused() {
    let brokers = Brokers::any();
    let topic = brokers.topic(1).await;
    old_copy_is_refused(&Scratch::new(), || brokers.kafka.sink(&topic)).await;
    assert_eq!(brokers.values(&topic, 1).len(), 20);
}
