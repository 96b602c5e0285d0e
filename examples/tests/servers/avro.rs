//! Avro between us and Apache's library for Java. The schema registry is a mock.

use std::sync::Arc;

use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::routing::{get, post};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use standfast::format::{Avro, Format};
use standfast::{Data, Timestamp};

use crate::support::*;

const TOOLS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tools");

fn java(command: &str, schema: &Value, value: &str) -> String {
    let scratch = Scratch::new();
    let classpath =
        succeeded(scratch.command(&format!("{TOOLS}/kafka-broker"), "classpath").output().unwrap());
    let mut java = scratch.command("java", "-XX:TieredStopAtLevel=1 -cp");
    java.args([
        classpath.trim(),
        &format!("{TOOLS}/AvroPeer.java"),
        command,
        &schema.to_string(),
        value,
    ]);
    succeeded(java.output().unwrap()).trim().to_owned()
}

/// It has one schema, with the id 1.
struct Registry {
    url: String,
    /// For so many more calls it has not heard of that.
    lag: Arc<Mutex<u32>>,
    schema: Value,
}

impl Registry {
    async fn of(schema: Value) -> Self {
        let (lag, text) = (Arc::<Mutex<u32>>::default(), schema.to_string());
        let fetch = async move |State(lag): State<Arc<Mutex<u32>>>, Path(id): Path<i32>| {
            let mut lag = lag.lock();
            *lag = lag.saturating_sub(1);
            match (id, *lag) {
                (1, 0) => (StatusCode::OK, json!({ "schema": text }).to_string()),
                _ => (StatusCode::NOT_FOUND, json!({ "error_code": 40403 }).to_string()),
            }
        };
        let routes = axum::Router::new()
            .route("/subjects/s/versions", post(async || r#"{"id": 1}"#))
            .route("/schemas/ids/{id}", get(fetch));
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        tokio::spawn(axum::serve(listener, routes.with_state(lag.clone())).into_future());
        Self { url, lag, schema }
    }

    fn avro(&self, own: &Value) -> Avro {
        Avro::new(&self.url).unwrap().schema("s", &own.to_string()).unwrap()
    }

    fn written_by_java(&self, value: &Value) -> Vec<u8> {
        let hex = java("write", &self.schema, &value.to_string());
        let bytes =
            (0..hex.len()).step_by(2).map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap());
        [0, 0, 0, 0, 1].into_iter().chain(bytes).collect()
    }

    async fn decode<T: Data>(&self, own: &Value, message: &[u8]) -> Result<T, String> {
        let avro = self.avro(own);
        if let Some(loading) = Format::<T>::load(&avro, Some(message)) {
            loading.await.unwrap();
        }
        avro.decode(message).map_err(|error| error.to_string())
    }

    async fn encode<T: Data>(&self, record: &T) -> Result<Vec<u8>, String> {
        let avro = self.avro(&self.schema);
        Format::<T>::load(&avro, None).unwrap().await.unwrap();
        avro.encode(record).map_err(|error| error.to_string())
    }

    /// Each side reads what the other has written. `value` is in Avro's JSON.
    async fn agree<T: Data + PartialEq + std::fmt::Debug>(&self, record: T, value: Value) {
        let ours: String =
            self.encode(&record).await.unwrap()[5..].iter().map(|it| format!("{it:02x}")).collect();
        assert_eq!(java("read", &self.schema, &ours).parse::<Value>().unwrap(), value);
        assert_eq!(self.decode(&self.schema, &self.written_by_java(&value)).await, Ok(record));
    }
}

fn record(name: &str, fields: &[(&str, Value)]) -> Value {
    let fields = fields.iter().map(|(name, kind)| json!({ "name": name, "type": kind }));
    json!({ "type": "record", "name": name, "fields": Vec::from_iter(fields) })
}

#[tokio::test]
async fn times_and_decimals_are_converted() {
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    struct Sale {
        micros: Timestamp,
        nanos: Timestamp,
        day: Timestamp,
        price: String,
    }
    let kind =
        |base, logical| json!({ "type": base, "logicalType": logical, "precision": 9, "scale": 2 });
    let fields = [
        ("micros", kind("long", "timestamp-micros")),
        ("nanos", kind("long", "timestamp-nanos")),
        ("day", kind("int", "date")),
        ("price", kind("bytes", "decimal")),
    ];
    let registry = Registry::of(record("Sale", &fields)).await;
    let at: Timestamp = "2030-01-01T00:00:00Z".parse().unwrap();
    let sale = Sale { micros: at, nanos: at, day: at, price: "12.34".into() };
    let value = json!({ "micros": 1_893_456_000_000_000i64, "nanos": 1_893_456_000_000_000_000i64, "day": 21_915, "price": "\u{4}\u{d2}" });
    registry.agree(sale.clone(), value).await;
    assert!(
        registry
            .encode(&Sale { price: "0.001".into(), ..sale })
            .await
            .unwrap_err()
            .contains("price")
    );
}

#[tokio::test]
async fn unions_aliases_and_defaults_are_resolved_as_the_specification_says() {
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    enum Event {
        Created { id: i64 },
        Deleted { id: i64 },
    }
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    struct Later {
        count: i64,
        mask: Vec<u8>,
    }
    let union = json!(["Created", "Deleted"].map(|name| record(name, &[("id", json!("long"))])));
    let mut three = union.clone();
    three.as_array_mut().unwrap().insert(1, record("Updated", &[("id", json!("long"))]));
    let (registry, updated) = (Registry::of(three.clone()).await, [0, 0, 0, 0, 1, 2, 14]);
    assert!(registry.decode::<Event>(&three, &updated).await.unwrap_err().contains("Updated"));
    assert!(registry.decode::<Value>(&three[0], &updated).await.unwrap_err().contains("Updated"));
    Registry::of(union)
        .await
        .agree(Event::Deleted { id: 7 }, json!({ "Deleted": { "id": 7 } }))
        .await;

    let registry = Registry::of(record("Row", &[("n", json!("int"))])).await;
    let later = json!({ "type": "record", "name": "Row", "fields": [
{ "name": "count", "type": "long", "aliases": ["n"], "default": 0 },
{ "name": "mask", "type": "bytes", "default": "\u{ff}" },
] });
    let message = registry.written_by_java(&json!({ "n": 5 }));
    assert_eq!(registry.decode(&later, &message).await, Ok(Later { count: 5, mask: vec![255] }));
}

#[tokio::test]
async fn a_value_that_the_schema_cannot_hold_is_refused() {
    let schema = json!({ "type": "record", "name": "Row", "fields": [{ "name": "userId", "type": "long", "default": 0 }] });
    let refusal = Registry::of(schema).await.encode(&json!({ "user_id": 7 })).await.unwrap_err();
    assert!(refusal.contains("user_id"), "{refusal}");
    let floats = Registry::of(json!("float")).await;
    assert!(
        floats.encode(&0.1).await.is_ok()
            && floats.encode(&1e300).await.is_err()
            && floats.encode(&16_777_217).await.is_err()
    );
}

#[tokio::test]
async fn unsigned_numbers_and_bytes_go_both_ways_and_a_null_is_no_empty_list() {
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    struct Row {
        n: u64,
        data: Vec<u8>,
        list: Vec<i32>,
    }
    let list = json!(["null", { "type": "array", "items": "int" }]);
    let registry = Registry::of(record(
        "Row",
        &[("n", json!("long")), ("data", json!("bytes")), ("list", list)],
    ))
    .await;
    let value = json!({ "n": 7, "data": "\u{0}\u{ff}", "list": { "array": [1] } });
    registry.agree(Row { n: 7, data: vec![0, 255], list: vec![1] }, value).await;
    assert!(
        registry
            .decode::<Row>(&registry.schema, &[0, 0, 0, 0, 1, 2, 0, 0])
            .await
            .unwrap_err()
            .contains("list")
    );

    let (whole, message) = (Registry::of(json!("bytes")).await, vec![0, 0, 0, 0, 1, 8, 9]);
    assert_eq!(whole.decode(&whole.schema, &message).await, Ok(vec![8u8, 9]));
    assert_eq!(whole.encode(&vec![8u8, 9]).await, Ok(message));
}

#[tokio::test]
async fn a_lagging_registry_is_asked_again_and_an_impossible_id_is_never_asked_for() {
    let registry = Registry::of(json!("long")).await;
    *registry.lag.lock() = 4;
    assert!(registry.decode::<i64>(&registry.schema, &[0, 255, 255, 255, 255]).await.is_err());
    assert_eq!(*registry.lag.lock(), 4);
    assert_eq!(registry.decode(&registry.schema, &[0, 0, 0, 0, 1, 14]).await, Ok(7i64));
}
