//! Brokers, and other clients of them than ours.

use std::collections::BTreeSet;
use std::process::Command;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, TopicReplication};
use rdkafka::client::DefaultClientContext;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::KafkaError;
use rdkafka::message::OwnedMessage;
use rdkafka::producer::{FutureProducer, FutureRecord};
use rdkafka::{ClientConfig, Message, Offset, TopicPartitionList};
use standfast::Kafka;

use crate::support::*;

pub const CALL_TIMEOUT: Duration = Duration::from_secs(60);
const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tools/kafka-broker");

pub struct Brokers {
    script: Process,
    pub scratch: Scratch,
    pub address: String,
    pub kafka: Kafka,
    pub admin: AdminClient<DefaultClientContext>,
    /// Of the one broker: its port for TLS with a client's certificate, and for SASL over TLS.
    pub secure: [u16; 2],
    /// And the ports that it gives out for two proxies, each with the one that it listens on.
    pub proxied: [(u16, u16); 2],
}

impl Drop for Brokers {
    fn drop(&mut self) {
        signal(&self.script.0, Signal::SIGTERM);
        let _ = self.script.0.wait();
    }
}

impl Brokers {
    pub fn start(nodes: usize) -> Self {
        let (scratch, [port, tls, sasl, a, b, c, d]) =
            (Scratch::new(), [(); 7].map(|()| free_port()));
        let mut command = scratch.command(SCRIPT, &format!(". {port} {nodes}"));
        if nodes == 1 {
            let _ = scratch.authority("ca");
            scratch
                .write("keystore.pem", scratch.read("ca-node.key") + &scratch.read("ca-node.pem"));
            scratch.write("extra.properties", SETTINGS);
            let listeners = |a, b| {
                format!(
                    "TLS://127.0.0.1:{tls},LOGIN://127.0.0.1:{sasl},A://127.0.0.1:{a},B://127.0.0.1:{b}"
                )
            };
            command
                .env("KAFKA_LISTENERS", listeners(b, d))
                .env("KAFKA_ADVERTISED", listeners(a, c));
        }
        let (mut script, address) =
            (Process::start(&scratch, "kafka", &mut command), format!("127.0.0.1:{port}"));
        until(|| {
            assert!(script.0.try_wait().unwrap().is_none(), "{}", scratch.read("kafka.log"));
            std::thread::sleep(Duration::from_millis(50));
            scratch.read("kafka.out").starts_with("ready")
        });
        let spare = scratch
            .read("ports")
            .lines()
            .skip(1)
            .take(nodes - 1)
            .map(|it| format!(",127.0.0.1:{it}"))
            .collect::<String>();
        let address = address + &spare;
        let admin = ClientConfig::new().set("bootstrap.servers", &address).create().unwrap();
        let (kafka, secure, proxied) = (Kafka::new(&address), [tls, sasl], [(a, b), (c, d)]);
        Self { script, scratch, address, kafka, admin, secure, proxied }
    }

    /// One broker, for as long as any test has it.
    pub fn shared() -> Arc<Self> {
        static SHARED: Mutex<Weak<Brokers>> = Mutex::new(Weak::new());
        let mut shared = SHARED.lock();
        let brokers = shared.upgrade().unwrap_or_else(|| Arc::new(Self::start(1)));
        *shared = Arc::downgrade(&brokers);
        brokers
    }

    pub fn client(&self) -> ClientConfig {
        ClientConfig::new().set("bootstrap.servers", &self.address).clone()
    }

    /// One of Kafka's own tools.
    pub fn tool(&self, class: &str, arguments: &str) -> Command {
        let classpath = succeeded(self.scratch.command(SCRIPT, "classpath").output().unwrap());
        let mut java = self.scratch.command(
            "java",
            "-XX:TieredStopAtLevel=1 -Dorg.slf4j.simpleLogger.defaultLogLevel=error",
        );
        java.args(["-cp", classpath.trim(), class, "--bootstrap-server", &self.address])
            .args(arguments.split(' '));
        java
    }

    pub fn configure(&self, arguments: &str) {
        succeeded(
            self.tool("org.apache.kafka.tools.ConfigCommand", &format!("--alter {arguments}"))
                .output()
                .unwrap(),
        );
    }

    pub async fn create(&self, topic: &str, partitions: i32, settings: &[(&str, &str)]) {
        let new = NewTopic::new(topic, partitions, TopicReplication::Fixed(-1));
        let new = settings.iter().fold(new, |new, (key, value)| new.set(key, value));
        self.admin.create_topics([&new], &AdminOptions::new()).await.unwrap().remove(0).unwrap();
        // A client remembers that it has not found a topic.
        let ask =
            |it: BaseConsumer| it.fetch_watermarks(topic, partitions - 1, Duration::from_secs(3));
        until(|| ask(self.client().create().unwrap()).is_ok());
    }

    pub async fn delete(&self, topic: &str) {
        self.admin.delete_topics(&[topic], &AdminOptions::new()).await.unwrap().remove(0).unwrap();
    }

    /// A new topic.
    pub async fn topic(&self, partitions: i32) -> String {
        let name = format!("test-{:x}", fastrand::u64(..));
        self.create(&name, partitions, &[]).await;
        name
    }

    pub fn producer(&self, settings: &[(&str, &str)]) -> FutureProducer {
        let mut config = self.client();
        settings
            .iter()
            .fold(config.set("enable.idempotence", "true"), |it, (key, value)| it.set(*key, *value))
            .create()
            .unwrap()
    }

    pub async fn produce(
        &self,
        topic: &str,
        partition: i32,
        values: impl IntoIterator<Item = impl ToString>,
    ) {
        send(&self.producer(&[]), topic, partition, values).await;
    }

    /// What is committed in a topic.
    pub fn messages(&self, topic: &str) -> Vec<OwnedMessage> {
        let mut config = self.client();
        config
            .set("group.id", "test")
            .set("enable.partition.eof", "true")
            .set("enable.auto.commit", "false");
        let consumer: BaseConsumer = config.set("fetch.wait.max.ms", "10").create().unwrap();
        let partitions = consumer.fetch_metadata(Some(topic), CALL_TIMEOUT).unwrap().topics()[0]
            .partitions()
            .len();
        let mut all = TopicPartitionList::new();
        all.add_partition_range(topic, 0, partitions as i32 - 1);
        all.set_all_offsets(Offset::Beginning).unwrap();
        consumer.assign(&all).unwrap();
        let (mut messages, mut ended) = (Vec::new(), BTreeSet::new());
        while ended.len() < partitions {
            match consumer.poll(CALL_TIMEOUT).unwrap() {
                Err(KafkaError::PartitionEOF(partition)) => ended.extend([partition]),
                // A broker may be down.
                message => messages.extend(message.map(|it| it.detach())),
            }
        }
        messages
    }

    pub fn values(&self, topic: &str) -> Vec<String> {
        let text = |it: &OwnedMessage| it.payload_view::<str>().unwrap().unwrap().to_owned();
        self.messages(topic).iter().map(text).collect()
    }
}

pub async fn send(
    producer: &FutureProducer,
    topic: &str,
    partition: i32,
    values: impl IntoIterator<Item = impl ToString>,
) {
    let send = |value: String| {
        let record = FutureRecord::<(), _>::to(topic).partition(partition).payload(&value);
        producer.send_result(record).map_err(|(error, _)| error).unwrap()
    };
    let sent: Vec<_> = values.into_iter().map(|value| send(value.to_string())).collect();
    assert!(futures::future::try_join_all(sent).await.unwrap().iter().all(Result::is_ok));
}

const SETTINGS: &str = r#"
authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer
allow.everyone.if.no.acl.found=true
log.cleaner.backoff.ms=200
quota.window.num=2
listener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,TLS:SSL,LOGIN:SASL_SSL,A:PLAINTEXT,B:PLAINTEXT
ssl.keystore.type=PEM
ssl.keystore.location=keystore.pem
ssl.truststore.type=PEM
ssl.truststore.location=ca.pem
listener.name.tls.ssl.client.auth=required
listener.name.login.sasl.enabled.mechanisms=PLAIN,SCRAM-SHA-256,SCRAM-SHA-512
listener.name.login.plain.sasl.jaas.config=org.apache.kafka.common.security.plain.PlainLoginModule required user_job="secret";
listener.name.login.scram-sha-256.sasl.jaas.config=org.apache.kafka.common.security.scram.ScramLoginModule required;
listener.name.login.scram-sha-512.sasl.jaas.config=org.apache.kafka.common.security.scram.ScramLoginModule required;
"#;
