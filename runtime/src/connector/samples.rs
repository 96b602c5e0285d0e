//! What connectors keep in checkpoints, as format version 1 has it. These must always open.

use serde_json::{Value, json};

use super::*;
use crate::base::codec;
use crate::base::data::Data;
#[cfg(any(feature = "kafka", feature = "nats", feature = "postgres"))]
use crate::dataflow::endpoint::Sink;
use crate::dataflow::endpoint::{RecordId, Source};

fn opens_whole<T: Data>(sample: Value) {
    let opened: T = codec::decode(&codec::encode(&sample).unwrap()).unwrap();
    assert_eq!(serde_json::to_value(opened).unwrap(), sample);
}

#[test]
fn the_position_in_a_followed_file() {
    let since = json!({ "secs_since_epoch": 1_900_000_000, "nanos_since_epoch": 5 });
    let mark = json!({ "offset": 0, "lines": 0, "sample": 0, "inode": 12, "since": since });
    opens_whole::<<FollowedFile<u8> as Source>::Position>(mark);
}

#[cfg(feature = "postgres")]
#[test]
fn the_token_of_postgres() {
    opens_whole::<<PostgresSink as Sink<u8>>::Token>(json!([r#"{"id":1}"#]));
}

#[cfg(feature = "nats")]
#[test]
fn the_position_and_token_of_jetstream() {
    opens_whole::<<JetStreamSource<u8> as Source>::Position>(
        json!({ "created": 1_900_000_000, "read": 7 }),
    );
    opens_whole::<<JetStreamSink as Sink<u8>>::Token>(
        json!({ "payloads": ["1", "2"], "after": 9 }),
    );
}

#[cfg(feature = "kafka")]
#[test]
fn the_position_and_token_of_kafka() {
    let cursor = json!({ "next": 7, "seen": { "greatest": 1000, "doubted": null } });
    let stored = codec::encode(&std::collections::BTreeMap::from([(3, &cursor)])).unwrap();
    let position: <KafkaSource<u8> as Source>::Position = codec::decode(&stored).unwrap();
    assert_eq!(codec::decode::<Value>(&codec::encode(&position[&3]).unwrap()).unwrap(), cursor);
    let token = json!({ "messages": [["key", "1"], [null, "2"]], "follows": true });
    opens_whole::<<KafkaSink<u8> as Sink<u8>>::Token>(token);
}

#[cfg(feature = "kafka")]
#[test]
fn the_position_of_kafka_in_format_2() {
    let seen = json!({ "greatest": 1000, "doubted": null });
    let cursor =
        json!({ "next": 7, "seen": seen, "place": ["topic", 3], "last": [6, 99], "end": 9 });
    let stored = codec::encode(&std::collections::BTreeMap::from([(0, &cursor)])).unwrap();
    let position: <KafkaSource<u8> as Source>::Position = codec::decode(&stored).unwrap();
    assert_eq!(codec::decode::<Value>(&codec::encode(&position[&0]).unwrap()).unwrap(), cursor);
}

#[test]
fn the_names_in_positions_and_tokens_are_pinned() {
    codec::assert_pinned::<<CsvSource<u8> as Source>::Position>("file-position-1");
    codec::assert_pinned::<<FollowedFile<u8> as Source>::Position>("log-position-1");
    codec::assert_pinned::<<FileSource<u8> as Source>::Position>("files-position-3");
    codec::assert_pinned::<RecordId>("record-id-1");
    #[cfg(feature = "nats")]
    {
        codec::assert_pinned::<<JetStreamSource<u8> as Source>::Position>("nats-position-2");
        codec::assert_pinned::<<JetStreamSink as Sink<u8>>::Token>("nats-token-2");
    }
    #[cfg(feature = "kafka")]
    {
        codec::assert_pinned::<<KafkaSource<u8> as Source>::Position>("kafka-position-2");
        codec::assert_pinned::<<KafkaSink<u8> as Sink<u8>>::Token>("kafka-token-2");
    }
}
