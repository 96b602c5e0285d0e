//! The conformance suite passes the built-in connectors, and fails broken ones.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use standfast::{
    Batch, CsvSource, Failure, Idempotent, IterSource, JsonLinesSink, JsonLinesSource, Part,
    Source, WriteAhead,
};
use standfast_chaos::{check_sink, check_source};

#[derive(Clone, Serialize, Deserialize)]
struct Row {
    n: u32,
}

#[tokio::test]
async fn the_built_in_sources_conform() {
    let rows = [1, 2, 3].map(|n| Row { n });
    check_source(IterSource::new(rows.clone()), &rows).await.unwrap();
    check_source(CsvSource::embedded("csv", "title\nN\r\n1\r\n\r\n2\r\n3"), &rows).await.unwrap();
    let lines = "\u{feff}{\"n\":1}\n{\"n\":2}\n{\"n\":3}\n";
    check_source(JsonLinesSource::embedded("json", lines), &rows).await.unwrap();
}

struct Forgetful;

impl Source for Forgetful {
    type Record = u32;
    type Position = u32;
    type Reader = u32;

    async fn open(&self, _: u32, _: Part) -> Result<u32, Failure> {
        Ok(0)
    }

    async fn read(&self, next: &mut u32, batch: &mut Batch<u32>) -> Result<u32, Failure> {
        batch.push(*next);
        *next += 1;
        Ok(*next)
    }
}

#[tokio::test]
async fn a_source_that_ignores_its_position_does_not() {
    let violation = check_source(Forgetful, &[0, 1, 2]).await.unwrap_err();
    assert!(violation.message().contains("opened after 1 records"), "{violation}");
}

#[tokio::test]
async fn the_built_in_sinks_conform_and_one_that_ignores_ids_does_not() {
    let records: Vec<u32> = (0..20).collect();
    let folder = tempfile::tempdir().unwrap();
    let published = async || {
        let files = std::fs::read_dir(folder.path()).unwrap().map(|entry| entry.unwrap().path());
        let files = files.filter(|file| file.extension().is_some_and(|it| it == "jsonl"));
        let text: String = files.map(|file| std::fs::read_to_string(file).unwrap()).collect();
        text.lines().map(|line| line.parse().unwrap()).collect()
    };
    check_sink(JsonLinesSink::new(folder.path()), &records, published).await.unwrap();

    let log = Arc::new(Mutex::new(Vec::new()));
    let (shared, logged) = (log.clone(), async || log.lock().clone());
    let append = move |batch: Vec<u32>| {
        shared.lock().extend(batch);
        async { Ok(()) }
    };
    check_sink(WriteAhead::new(append.clone()), &records, logged).await.unwrap();

    log.lock().clear();
    let careless = Idempotent::new(move |batch: Vec<(_, u32)>| {
        append(batch.into_iter().map(|it| it.1).collect())
    });
    let violation = check_sink(careless, &records, logged).await.unwrap_err();
    assert!(violation.message().contains("the same commit again"), "{violation}");

    let table = Arc::new(Mutex::new(BTreeMap::new()));
    let shared = table.clone();
    let upsert = Idempotent::new(move |batch: Vec<(_, u32)>| {
        shared.lock().extend(batch);
        async { Ok(()) }
    });
    check_sink(upsert, &records, async || table.lock().values().copied().collect()).await.unwrap();
}
