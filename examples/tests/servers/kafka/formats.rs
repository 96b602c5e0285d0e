//! Values in other formats than JSON. The schema registry is a mock of Confluent's documented API.

use std::sync::Arc;

use axum::extract::{Path, State};
use axum::http::{HeaderMap, StatusCode};
use axum::routing::{get, post};
use parking_lot::Mutex;
use rdkafka::Message;
use rdkafka::producer::FutureRecord;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use standfast::format::{Avro, Custom, Protobuf, Raw};
use standfast::{Config, Job, Poison};

use super::brokers::{Brokers, CALL_TIMEOUT};
use super::source::backfill;
use crate::support::*;

#[derive(Clone, PartialEq, Serialize, Deserialize, prost::Message)]
struct Click {
    #[prost(int64, tag = "1")]
    user: i64,
    #[prost(string, tag = "2")]
    page: String,
}

fn click() -> [Click; 1] {
    [Click { user: 150, page: "hi".to_owned() }]
}

#[tokio::test]
async fn protobuf_bytes_and_closures() {
    let brokers = Brokers::shared();
    let (kafka, topic, other) = (&brokers.kafka, brokers.topic(1).await, brokers.topic(1).await);
    deliver(&click(), kafka.sink(&topic).format(Protobuf), Config::new()).await.unwrap();
    assert_eq!(
        backfill(kafka.source::<Vec<u8>>(&topic).format(Raw)).await,
        [b"\x08\x96\x01\x12\x02hi"]
    );
    assert_eq!(backfill(kafka.source::<Click>(&topic).format(Protobuf)).await, click());

    let hex = || Custom::encoding(|number: &u32| Ok(format!("{number:x}").into()));
    deliver(&[255], kafka.sink(&other).format(hex()), Config::new()).await.unwrap();
    let parse = Custom::decoding(|bytes| Ok(u32::from_str_radix(str::from_utf8(bytes)?, 16)?));
    assert_eq!(
        (brokers.values(&other), backfill(kafka.source(&other).format(parse)).await),
        (vec!["ff".into()], vec![255])
    );
    let job = Job::new("test");
    job.source("in", kafka.source(&other).format(hex())).discard();
    assert!(
        failure_of(job, Config::new().poison(Poison::DeadLetter))
            .await
            .contains("`Custom::decoding`")
    );
}

#[derive(Default)]
struct Registry {
    /// Each with its subject. The first has the id 1.
    schemas: Vec<(String, Value)>,
    calls: u32,
}

type Shared = State<Arc<Mutex<Registry>>>;
type Answer = (StatusCode, axum::Json<Value>);

fn refusal(status: StatusCode, code: u32, message: &str) -> Answer {
    (status, json!({ "error_code": code, "message": message }).into())
}

async fn register(
    State(registry): Shared,
    Path(subject): Path<String>,
    headers: HeaderMap,
    body: String,
) -> Answer {
    if headers.get("authorization").is_none_or(|it| it != "Basic am9iOnNlY3JldA==") {
        return refusal(StatusCode::UNAUTHORIZED, 401, "Unauthorized");
    }
    let schemas = &mut registry.lock().schemas;
    schemas.push((subject, serde_json::from_str(&body).unwrap()));
    (StatusCode::OK, json!({ "id": schemas.len() }).into())
}

/// The first call finds it down.
async fn fetch(State(registry): Shared, Path(id): Path<usize>) -> Answer {
    let mut registry = registry.lock();
    registry.calls += 1;
    match registry.schemas.get(id - 1) {
        _ if registry.calls == 1 => {
            refusal(StatusCode::INTERNAL_SERVER_ERROR, 50001, "Error in the backend data store")
        }
        Some((_, schema)) => (StatusCode::OK, schema.clone().into()),
        None => refusal(StatusCode::NOT_FOUND, 40403, "Schema not found"),
    }
}

#[tokio::test]
async fn avro_is_framed_registered_and_resolved_and_only_a_bad_message_is_poison() {
    let (brokers, registry) = (Brokers::shared(), Arc::<Mutex<Registry>>::default());
    let routes = axum::Router::new()
        .route("/subjects/{subject}/versions", post(register))
        .route("/schemas/ids/{id}", get(fetch));
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, routes.with_state(registry.clone())).into_future());
    let avro = |more: &str| {
        let fields = r#"{"name": "user", "type": "long"}, {"name": "page", "type": "string"}"#;
        let schema =
            format!(r#"{{"type": "record", "name": "Click", "fields": [{fields}{more}]}}"#);
        Avro::new(&url).unwrap().schema("clicks/a b?", &schema).unwrap()
    };
    let (kafka, topic) = (&brokers.kafka, brokers.topic(1).await);
    let refused =
        deliver(&click(), kafka.sink(&brokers.topic(1).await).format(avro("")), Config::new())
            .await;
    assert!(refused.unwrap_err().to_string().contains("401 Unauthorized"));
    deliver(&click(), kafka.sink(&topic).format(avro("").login("job", "secret")), Config::new())
        .await
        .unwrap();
    assert_eq!(brokers.messages(&topic)[0].payload().unwrap(), b"\0\0\0\0\x01\xac\x02\x04hi");
    assert_eq!(registry.lock().schemas[0].0, "clicks/a b?");

    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    struct Later {
        user: i64,
        depth: i32,
    }
    let bad: [(&[u8], _); 4] = [
        (b"{}", "zero byte"),
        (b"\0\0\0\0\x09\x02", "no schema 9"),
        (b"\0\0\0\0\x01\x02\x00\x00", "1 bytes follow"),
        (b"\0\0\0\0\x01\x02\xfe\xff\xff\xff\xff\x7f", "allocat"),
    ];
    for (bytes, _) in bad {
        brokers
            .producer(&[])
            .send(FutureRecord::<(), _>::to(&topic).payload(bytes), CALL_TIMEOUT)
            .await
            .unwrap();
    }
    let (job, later) =
        (Job::new("test"), avro(r#", {"name": "depth", "type": "int", "default": 3}"#));
    let read =
        job.source("in", kafka.source::<Later>(&topic).format(later).stop_at_end()).output("out");
    let letters = job.dead_letters().output("letters");
    let _running = job.start(Config::new().poison(Poison::DeadLetter)).await.unwrap();
    let (read, letters) =
        within(async { tokio::try_join!(read.into_vec(), letters.into_vec()) }).await.unwrap();
    assert_eq!((read, letters.len()), (vec![Later { user: 150, depth: 3 }], 4));
    assert!(
        letters.iter().zip(bad).all(|(letter, (_, cause))| letter.cause.contains(cause)),
        "{letters:?}"
    );
}
