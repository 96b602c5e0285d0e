//! What a sink writes, where, and what it refuses.

use std::collections::BTreeMap;
use std::time::Duration;

use rdkafka::Message;
use rdkafka::admin::{AdminOptions, NewPartitions, ResourceSpecifier};
use rdkafka::message::Headers;
use rdkafka::producer::FutureRecord;
use serde_json::{Value, json};
use standfast::format::{Json, Raw};
use standfast::{Config, IterSource, Job, Kafka, KafkaEnvelope, Poison, Timestamp, Tls};

use super::brokers::{Brokers, CALL_TIMEOUT};
use super::source::backfill;
use crate::support::*;

#[tokio::test]
async fn source_and_sink_conform() {
    let brokers = Brokers::shared();
    let (topic, records) = (brokers.topic(1).await, (0..20).collect::<Vec<u32>>());
    let visible = async || brokers.values(&topic).iter().map(|it| it.parse().unwrap()).collect();
    standfast_chaos::check_sink(brokers.kafka.sink(&topic), &records, visible).await.unwrap();
    standfast_chaos::check_source(brokers.kafka.source(&topic), &records).await.unwrap();
}

#[tokio::test]
async fn an_envelope_says_where_a_message_goes_and_what_it_has() {
    let brokers = Brokers::shared();
    let (usual, other, time) =
        (brokers.topic(3).await, brokers.topic(1).await, Timestamp::from_millis(1_790_000_000_000));
    let elsewhere = other.clone();
    let sink = brokers.kafka.sink(&usual).envelope(move |&number: &u32| match number {
        0 => KafkaEnvelope::new()
            .key([0, 255])
            .partition(2)
            .timestamp(time)
            .header("a", "1")
            .header("a", [200]),
        1 => KafkaEnvelope::new().key("gone").topic(&*elsewhere).tombstone(),
        2 => KafkaEnvelope::new().partition(3),
        3 => KafkaEnvelope::new().topic("no\0name"),
        _ => KafkaEnvelope::new().partition(-1),
    });
    let letters =
        deliver(&[0, 1, 2, 3, 4], sink, Config::new().poison(Poison::DeadLetter)).await.unwrap();
    let causes: BTreeMap<_, _> = letters.iter().map(|it| (&*it.record, &*it.cause)).collect();
    for (record, cause) in [("2", "UnknownPartition"), ("3", "no topic's name"), ("4", "below 0")] {
        assert!(causes.len() == 3 && causes[record].contains(cause), "{causes:?}");
    }

    let ([first], [second]) = (&brokers.messages(&usual)[..], &brokers.messages(&other)[..]) else {
        panic!("each has one")
    };
    assert_eq!(
        (first.key(), first.partition(), first.timestamp().to_millis()),
        (Some(&[0, 255][..]), 2, Some(time.as_millis()))
    );
    assert_eq!(first.headers().unwrap().get(1).value, Some(&[200][..]));
    assert_eq!((second.key(), second.payload()), (Some(&b"gone"[..]), None));
    let read = backfill(brokers.kafka.messages::<u32>(&usual, Json)).await.remove(0);
    assert_eq!(
        (read.topic, read.partition, read.timestamp, read.key, read.value),
        (usual, 2, Some(time), Some(vec![0, 255]), Some(0))
    );
    assert_eq!(read.headers, [("a".into(), Some(b"1".to_vec())), ("a".into(), Some(vec![200]))]);
}

#[tokio::test]
async fn a_sink_that_only_routes_reopens_and_takes_a_partition_that_is_new() {
    let brokers = Brokers::shared();
    let (topic, job) = (brokers.topic(1).await, Job::new("test"));
    let (name, (input, partitions)) = (topic.clone(), job.input::<i32>("in"));
    let route = move |&partition: &i32| KafkaEnvelope::new().topic(&*name).partition(partition);
    partitions.sink("out", brokers.kafka.sink("never-written").envelope(route));
    let running = job.start(Config::new()).await.unwrap();
    for (count, partition) in [(1, 0), (2, 1), (3, 1)] {
        match count {
            2 => drop(
                brokers
                    .admin
                    .create_partitions([&NewPartitions::new(&topic, 2)], &AdminOptions::new())
                    .await,
            ),
            3 => kill_each_task(&running).await,
            _ => {}
        }
        soon(async || {
            brokers.admin.inner().fetch_metadata(Some(&topic), CALL_TIMEOUT).unwrap().topics()[0]
                .partitions()
                .len()
                > partition as usize
        })
        .await;
        input.send(partition).await.unwrap();
        soon(async || brokers.values(&topic).len() == count).await;
    }
}

#[tokio::test]
async fn keys_land_where_the_java_client_puts_them() {
    let brokers = Brokers::shared();
    let (ours, theirs) = (brokers.topic(7).await, brokers.topic(7).await);
    let keys: Vec<_> = (0..60).map(|n| "ké".repeat(n % 7) + &"9".repeat(n / 7)).collect();
    deliver(&keys, brokers.kafka.sink(&ours).key(String::clone), Config::new()).await.unwrap();
    brokers
        .scratch
        .write(&theirs, keys.iter().map(|key| format!("{key}\t0\n")).collect::<String>());
    let mut java = brokers.tool(
        "org.apache.kafka.tools.ConsoleProducer",
        &format!("--topic {theirs} --reader-property parse.key=true"),
    );
    succeeded(
        java.stdin(std::fs::File::open(brokers.scratch.path(&theirs)).unwrap()).output().unwrap(),
    );
    let placed = |topic| {
        BTreeMap::from_iter(
            brokers
                .messages(topic)
                .iter()
                .map(|it| (it.key().unwrap_or_default().to_vec(), it.partition())),
        )
    };
    assert_eq!((placed(&ours), placed(&ours).len()), (placed(&theirs), 60));
}

#[tokio::test]
async fn tls_and_each_kind_of_login_meet_the_broker() {
    let brokers = Brokers::shared();
    for mechanism in ["SCRAM-SHA-256", "SCRAM-SHA-512"] {
        brokers.configure(&format!(
            "--entity-type users --entity-name job --add-config {mechanism}=[password=secret]"
        ));
    }
    let (path, [tls, sasl]) = (
        |name| brokers.scratch.path(name),
        brokers.secure.map(|it| Kafka::new(&format!("127.0.0.1:{it}"))),
    );
    let trusting = Tls::trusting(path("ca.pem"));
    let logins = ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"]
        .map(|it| sasl.clone().tls(trusting.clone()).login(it, "job", "secret"));
    for kafka in logins.into_iter().chain([tls
        .clone()
        .tls(trusting.clone().identity(path("ca-node.pem"), path("ca-node.key")))])
    {
        let topic = brokers.topic(1).await;
        deliver(&[1u32, 2], kafka.sink(&topic), Config::new()).await.unwrap();
        assert_eq!(backfill(kafka.source::<u32>(&topic)).await, [1, 2]);
    }
    let refusal = async |(kafka, cause): (Kafka, &str)| {
        let error = deliver(&[1], kafka.sink("any"), Config::new().retry_for(Duration::ZERO))
            .await
            .unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    };
    let strangers = [
        (sasl.tls(trusting).login("PLAIN", "job", "wrong"), "Invalid username or password"),
        (tls.tls(Scratch::new().authority("gone")), "ssl.ca.location"),
    ];
    futures::future::join_all(strangers.map(refusal)).await;
}

#[tokio::test]
async fn the_progress_topic_is_made_compacted_and_one_that_would_forget_is_refused() {
    let brokers = Brokers::shared();
    let (topic, forgetful) = (brokers.topic(1).await, brokers.topic(1).await);
    deliver(&[1], brokers.kafka.sink(&topic), Config::new()).await.unwrap();
    let progress = format!("{topic}.standfast");
    let found = brokers
        .admin
        .describe_configs([&ResourceSpecifier::Topic(&progress)], &AdminOptions::new())
        .await;
    assert_eq!(
        found.unwrap().remove(0).unwrap().get("cleanup.policy").unwrap().value.as_deref(),
        Some("compact")
    );
    let refused =
        deliver(&[1], brokers.kafka.sink(&topic).progress_topic(&forgetful), Config::new()).await;
    assert!(refused.unwrap_err().to_string().contains("--add-config cleanup.policy=compact"));
}

#[tokio::test]
async fn under_a_quota_a_batch_that_takes_longer_than_a_transaction_may_gets_through() {
    let (brokers, scratch) = (Brokers::shared(), Scratch::new());
    let topic = brokers.topic(1).await;
    brokers.configure(
        "--entity-type clients --entity-name slow --add-config producer_byte_rate=150000",
    );
    let kafka =
        brokers.kafka.clone().set("client.id", "slow").set("transaction.timeout.ms", "4000");
    // They are one batch, as only the checkpoint at their end commits them.
    let records: Vec<_> = (0..2000).map(|number| format!("{number:1000}")).collect();
    let config =
        Config::new().store(scratch.path("store")).checkpoint_interval(Duration::from_secs(600));
    let job = Job::new("test");
    job.source("in", IterSource::new(records.clone())).sink("out", kafka.sink(&topic).format(Raw));
    let running = job.start(config.stop_timeout(2 * CALL_TIMEOUT)).await.unwrap();
    soon(async || !brokers.values(&topic).is_empty()).await;
    assert!(brokers.values(&topic).len() < 2000, "the quota holds it up");
    running.faults().kill_primary("out").await.unwrap();
    within(running.wait()).await.unwrap();
    assert!(brokers.values(&topic) == records);
}

#[tokio::test]
async fn a_message_over_the_limit_of_the_topic_or_of_the_client_is_poison() {
    let brokers = Brokers::shared();
    for (topic, limit, bytes) in [("small", "2000", 3000), ("large", "9000000", 2_000_000)] {
        brokers.create(topic, 1, &[("max.message.bytes", limit)]).await;
        let records = [json!(1), json!(2), json!("x".repeat(bytes)), json!(4)];
        let kafka = brokers.kafka.clone().set("message.max.bytes", "1000000");
        third_is_refused(records, || kafka.sink(topic), "MessageSizeTooLarge").await;
        assert_eq!(brokers.values(topic), ["1", "2", "4"]);
    }
    let sink = brokers.kafka.sink("large").progress_topic("another");
    deliver(&["x".repeat(2_000_000)], sink, Config::new()).await.unwrap();
    assert_eq!(brokers.values("large").len(), 4, "by default the topic's limit is the only one");
}

#[tokio::test]
async fn an_old_copy_of_the_store_is_refused() {
    let brokers = Brokers::shared();
    let topic = brokers.topic(1).await;
    old_copy_is_refused(&Scratch::new(), || brokers.kafka.sink(&topic)).await;
    assert_eq!(brokers.values(&topic).len(), 20);
}

#[tokio::test]
async fn topics_that_were_restored_from_a_backup_are_refused() {
    let brokers = Brokers::shared();
    let (topic, producer, mut backup) = (brokers.topic(1).await, brokers.producer(&[]), Vec::new());
    let progress = format!("{topic}.standfast");
    let swap = async |restores: bool| {
        if !restores {
            return backup = [brokers.messages(&topic), brokers.messages(&progress)].concat();
        }
        for (topic, policy) in [(&topic, "delete"), (&progress, "compact")] {
            brokers.delete(topic).await;
            brokers.create(topic, 1, &[("cleanup.policy", policy)]).await;
        }
        for it in &backup {
            let copy = FutureRecord {
                key: it.key(),
                payload: it.payload(),
                ..FutureRecord::to(it.topic())
            };
            producer.send(copy, CALL_TIMEOUT).await.unwrap();
        }
    };
    restored_backup_is_refused(|| brokers.kafka.sink(&topic), swap).await;
    let numbers = brokers
        .values(&topic)
        .into_iter()
        .map(|it| serde_json::from_str::<Value>(&it).unwrap()["n"].take());
    assert!(numbers.eq((0..10).chain(20..30)));

    // The progress topic is whole, and only the other has lost its messages.
    let (scratch, topic) = (Scratch::new(), brokers.topic(1).await);
    let config = Config::new().store(scratch.path("store"));
    deliver(&[1, 2], brokers.kafka.sink(&topic), config.clone()).await.unwrap();
    brokers.delete(&topic).await;
    brokers.create(&topic, 1, &[]).await;
    let refused =
        deliver(&[1, 2, 3], brokers.kafka.sink(&topic), config.clone()).await.unwrap_err();
    assert!(refused.to_string().contains("from offset 0 up to 2"), "{refused}");
    deliver(&[1, 2], brokers.kafka.sink(&topic), config.clone().accept_rollback(true))
        .await
        .unwrap();
    deliver(&[1, 2, 3], brokers.kafka.sink(&topic), config).await.unwrap();
    assert_eq!(brokers.values(&topic), ["3"]);
}

#[tokio::test]
async fn updates_are_keyed_messages_and_tombstones() {
    let brokers = Brokers::shared();
    let topic = brokers.topic(3).await;
    rank_into(|| brokers.kafka.updates(&topic, Json)).await;
    let text = |bytes: &[u8]| String::from_utf8(bytes.to_vec()).unwrap();
    let messages = brokers.messages(&topic);
    let last: BTreeMap<_, _> =
        messages.iter().map(|it| (text(it.key().unwrap()), it.payload().map(text))).collect();
    assert_eq!(last.len(), 10);
    let expected =
        LAST_RANKS.map(|(group, rank, n)| (format!("[{group},{rank}]"), format!(r#"{{"n":{n}}}"#)));
    assert_eq!(
        Vec::from_iter(last.into_iter().filter_map(|(key, value)| Some((key, value?)))),
        expected
    );
}

#[tokio::test]
async fn one_message_without_a_key_among_thousands_for_a_compacted_topic_is_the_only_poison() {
    let (brokers, topic) = (Brokers::shared(), format!("test-{:x}", fastrand::u64(..)));
    brokers.create(&topic, 1, &[("cleanup.policy", "compact")]).await;
    let sink = brokers.kafka.sink(&topic).envelope(|&number: &u32| match number {
        1500 => KafkaEnvelope::new(),
        _ => KafkaEnvelope::new().key(number.to_string()),
    });
    let letters = deliver(&Vec::from_iter(0..3000), sink, Config::new().poison(Poison::DeadLetter))
        .await
        .unwrap();
    assert_eq!(Vec::from_iter(letters.iter().map(|it| &*it.record)), ["1500"]);
    assert!(
        brokers
            .values(&topic)
            .into_iter()
            .eq((0..3000).filter(|it| *it != 1500).map(|it| it.to_string()))
    );
}

#[tokio::test]
async fn the_progress_topic_has_as_many_replicas_as_the_output() {
    use rdkafka::admin::{NewTopic, TopicReplication};
    let brokers = Brokers::start(3);
    let two = NewTopic::new("two", 1, TopicReplication::Fixed(2));
    brokers.admin.create_topics([&two], &AdminOptions::new()).await.unwrap().remove(0).unwrap();
    let replicas = |topic| {
        let found = brokers.admin.inner().fetch_metadata(None, CALL_TIMEOUT).unwrap();
        Some(
            found
                .topics()
                .iter()
                .find(|it| it.name() == topic)?
                .partitions()
                .first()?
                .replicas()
                .len(),
        )
    };
    until(|| replicas("two") == Some(2));
    deliver(&[1], brokers.kafka.sink("two"), Config::new()).await.unwrap();
    assert_eq!(replicas("two.standfast"), Some(2));
}

#[tokio::test]
async fn two_jobs_with_sinks_of_one_name_share_a_topic() {
    let brokers = Brokers::shared();
    let (topic, mut jobs) = (brokers.topic(1).await, Vec::new());
    for name in ["first", "second"] {
        let job = Job::new(name);
        let (input, numbers) = job.input::<u32>("in");
        numbers.sink("out", brokers.kafka.sink(&topic));
        jobs.push((input, job.start(Config::new()).await.unwrap()));
    }
    for number in 0..6 {
        let (input, running) = &jobs[number % 2];
        input.send(number as u32).await.unwrap();
        tokio::select! {
        ended = running.wait() => panic!("{ended:?}"),
        () = soon(async || brokers.values(&topic).len() > number) => {}
        }
    }
    assert_eq!(brokers.values(&topic), ["0", "1", "2", "3", "4", "5"]);
}

#[tokio::test]
async fn a_store_finds_its_place_under_the_transactional_id_of_format_2() {
    let (brokers, scratch) = (Brokers::shared(), Scratch::new());
    let (topic, records) = (brokers.topic(1).await, Vec::from_iter(0..20));
    let (config, former) = (Config::new().store(scratch.path("store")), format!("{topic}.former"));
    deliver(&records[..10], brokers.kafka.sink(&topic), config.clone()).await.unwrap();
    brokers.create(&former, 1, &[("cleanup.policy", "compact")]).await;
    let key = format!("standfast-{topic}-out-0");
    let notes = brokers.messages(&format!("{topic}.standfast"));
    let note = notes
        .iter()
        .rfind(|it| it.key().unwrap().starts_with(key.as_bytes()) && it.payload().is_some())
        .unwrap();
    let copy = FutureRecord::to(&former).key(&key).payload(note.payload().unwrap());
    brokers
        .producer(&[])
        .send(copy.headers(note.headers().cloned().unwrap_or_default()), CALL_TIMEOUT)
        .await
        .unwrap();
    let afresh =
        deliver(&records, brokers.kafka.sink(&topic).progress_topic(&former), Config::new()).await;
    assert!(afresh.unwrap_err().to_string().contains("a run with another store"));
    deliver(&records, brokers.kafka.sink(&topic).progress_topic(&former), config).await.unwrap();
    assert!(brokers.values(&topic).into_iter().eq(records.iter().map(u32::to_string)));
}
