//! Files in a bucket that misbehaves as S3 is documented to. MinIO does none of this, so it is a mock.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, Query, State};
use axum::http::{HeaderMap, Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use standfast::{Config, Data, FileSink, FileSource, Job};

use crate::support::*;

#[derive(Default)]
struct Bucket {
    objects: BTreeMap<String, Bytes>,
    /// So many copies are answered with 200, and not made.
    lost_copies: u32,
    /// So many creations are answered with 409.
    conflicts: u32,
    /// How long an upload of over a megabyte takes.
    upload_time: Duration,
    sent_bytes: usize,
}

type Shared = Arc<Mutex<Bucket>>;

fn spend(count: &mut u32) -> bool {
    std::mem::replace(count, count.saturating_sub(1)) > 0
}

impl Bucket {
    fn list(&self, query: &BTreeMap<String, String>) -> String {
        let prefix = query.get("prefix").map_or("", |it| it);
        let entry = |(key, bytes): (&String, &Bytes)| {
            Some(match key.strip_prefix(prefix)?.split_once('/') {
                Some((folder, _)) => {
                    format!("<CommonPrefixes><Prefix>{prefix}{folder}/</Prefix></CommonPrefixes>")
                }
                None => format!(
                    "<Contents><Key>{key}</Key><Size>{}</Size><LastModified>2026-01-01T00:00:00Z</LastModified><ETag>e</ETag></Contents>",
                    bytes.len()
                ),
            })
        };
        let entries: BTreeSet<_> = self.objects.iter().filter_map(entry).collect();
        format!("<ListBucketResult>{}</ListBucketResult>", String::from_iter(entries))
    }

    fn get(&mut self, key: &str, range: Option<&str>) -> Response {
        let Some(bytes) = self.objects.get(key) else {
            return StatusCode::NOT_FOUND.into_response();
        };
        let Some((first, last)) = range.and_then(|it| it.strip_prefix("bytes=")?.split_once('-'))
        else {
            return ([("etag", "e")], bytes.clone()).into_response();
        };
        let (first, last) = (
            first.parse::<usize>().unwrap(),
            last.parse().unwrap_or(usize::MAX).min(bytes.len() - 1),
        );
        self.sent_bytes += last + 1 - first;
        let headers = [
            ("etag", "e".to_owned()),
            ("content-range", format!("bytes {first}-{last}/{}", bytes.len())),
        ];
        (StatusCode::PARTIAL_CONTENT, headers, bytes.slice(first..=last)).into_response()
    }

    fn put(&mut self, key: &str, headers: &HeaderMap, mut body: Bytes) -> Response {
        if let Some(source) = headers.get("x-amz-copy-source") {
            let source =
                source.to_str().unwrap().trim_start_matches('/').strip_prefix("bucket/").unwrap();
            let Some(found) = self.objects.get(source) else {
                return StatusCode::NOT_FOUND.into_response();
            };
            if spend(&mut self.lost_copies) {
                return StatusCode::OK.into_response();
            }
            body = found.clone();
        } else if headers.contains_key("if-none-match") && spend(&mut self.conflicts) {
            return StatusCode::CONFLICT.into_response();
        } else if headers.contains_key("if-none-match") && self.objects.contains_key(key) {
            return StatusCode::PRECONDITION_FAILED.into_response();
        }
        self.objects.insert(key.to_owned(), body);
        [("etag", "e")].into_response()
    }
}

async fn answer(
    State(bucket): State<Shared>,
    (method, uri, headers): (Method, Uri, HeaderMap),
    Query(query): Query<BTreeMap<String, String>>,
    body: Bytes,
) -> Response {
    let upload_time = bucket.lock().upload_time;
    if body.len() > 1 << 20 {
        tokio::time::sleep(upload_time).await;
    }
    let (mut bucket, key) =
        (bucket.lock(), uri.path().strip_prefix("/bucket/").unwrap_or_default());
    match method {
        Method::GET if key.is_empty() => bucket.list(&query).into_response(),
        Method::GET | Method::HEAD => {
            bucket.get(key, headers.get("range").map(|it| it.to_str().unwrap()))
        }
        Method::PUT => bucket.put(key, &headers, body),
        _ => {
            let text = String::from_utf8_lossy(&body);
            let key = text.split_once("<Key>").and_then(|it| it.1.split('<').next()).unwrap_or(key);
            bucket.objects.remove(key);
            format!("<DeleteResult><Deleted><Key>{key}</Key></Deleted></DeleteResult>")
                .into_response()
        }
    }
}

/// The S3 client takes its endpoint from the environment, so the test runs again in a process that has it.
async fn with_bucket(test: impl AsyncFnOnce(Shared)) {
    let Ok(address) = std::env::var("MOCK_BUCKET") else {
        let (address, thread) = (format!("127.0.0.1:{}", free_port()), std::thread::current());
        let mut again = std::process::Command::new(std::env::current_exe().unwrap());
        again.args(["--exact", "--nocapture", thread.name().unwrap()]).envs(DUMMY_KEYS);
        again.env("AWS_ENDPOINT", format!("http://{address}")).env("MOCK_BUCKET", address);
        return assert!(succeeded(again.output().unwrap()).contains("1 passed"));
    };
    let (bucket, listener) =
        (Shared::default(), tokio::net::TcpListener::bind(address).await.unwrap());
    let routes = axum::Router::new().fallback(answer).layer(DefaultBodyLimit::disable());
    tokio::spawn(axum::serve(listener, routes.with_state(bucket.clone())).into_future());
    test(bucket).await;
}

async fn read<T: Data>(source: FileSource<T>) -> Vec<T> {
    let job = Job::new("test");
    let records = job.source("in", source).output("records");
    let _running = job.start(Config::new()).await.unwrap();
    within(records.into_vec()).await.unwrap()
}

async fn round_trip<T: Data + PartialEq>(records: &[T]) {
    deliver(records, FileSink::json_lines("s3://bucket/out"), Config::new()).await.unwrap();
    assert!(read(FileSource::<T>::json_lines("s3://bucket/out")).await == records);
}

#[tokio::test]
async fn a_copy_that_is_only_said_to_be_made_loses_nothing() {
    with_bucket(async |bucket| {
        bucket.lock().lost_copies = 2;
        round_trip(&[1, 2, 3]).await;
        assert_eq!(bucket.lock().lost_copies, 0);
    })
    .await;
}

#[tokio::test]
async fn a_creation_that_meets_another_is_tried_again() {
    with_bucket(async |bucket| {
        bucket.lock().conflicts = 2;
        round_trip(&[1, 2, 3]).await;
        assert_eq!(bucket.lock().conflicts, 0);
    })
    .await;
}

#[tokio::test]
async fn a_slow_upload_may_finish() {
    with_bucket(async |bucket| {
        bucket.lock().upload_time = Duration::from_secs(32);
        round_trip(&["x".repeat(2 << 20)]).await;
    })
    .await;
}

#[tokio::test]
async fn an_odd_key_hides_no_other_and_keys_are_read_in_byte_order() {
    with_bucket(async |bucket| {
        let files = [("in//a.json", "0"), ("in/day-2/1.json", "1"), ("in/day/1.json", "2")];
        bucket.lock().objects.extend(files.map(|(key, text)| (key.to_owned(), text.into())));
        assert_eq!(read(FileSource::<u8>::json_lines("s3://bucket/in")).await, [1, 2]);
    })
    .await;
}

#[tokio::test]
async fn the_bytes_of_a_parquet_file_are_fetched_about_once() {
    #[derive(Clone, PartialEq, Serialize, Deserialize)]
    struct Wide {
        a: String,
        b: String,
        c: String,
        d: String,
    }
    with_bucket(async |bucket| {
        let mut random = fastrand::Rng::with_seed(1);
        let mut text = || (0..2000).map(|_| random.alphanumeric()).collect();
        let rows =
            Vec::from_iter((0..2000).map(|_| Wide { a: text(), b: text(), c: text(), d: text() }));
        let scratch = Scratch::new();
        let once = Config::new()
            .commit(standfast::Commit::Checkpoint)
            .checkpoint_interval(Duration::from_secs(3600));
        deliver(&rows, FileSink::parquet(scratch.path("out")), once).await.unwrap();
        let file = std::fs::read(&scratch.files("out", "parquet")[0]).unwrap();
        let size = file.len();
        bucket.lock().objects.insert("in/a.parquet".into(), file.into());
        assert!(read(FileSource::<Wide>::parquet("s3://bucket/in")).await == rows);
        let sent = bucket.lock().sent_bytes;
        assert!((size * 9 / 10..size * 12 / 10).contains(&sent), "{sent} of {size}");
    })
    .await;
}
