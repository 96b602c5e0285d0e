//! Parquet files of our own. Those of another writer, and another reader, are tested with the servers.
//! These stand alone, so that the tests of jobs need no second build with the feature.

#![cfg(feature = "parquet")]

#[path = "job/file_support.rs"]
mod file_support;
#[expect(dead_code, reason = "the tests of jobs use the rest")]
#[path = "job/support.rs"]
mod support;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use standfast::{Either, FileSink, FileSource, Job, Mode, Timestamp};

use crate::file_support::{Row, files, read, write};
use crate::support::*;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum Colour {
    Red,
    Green,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Wide {
    at: Timestamp,
    until: Option<Timestamp>,
    colour: Colour,
    share: f64,
    rows: Vec<Row>,
    counts: BTreeMap<String, u8>,
}

fn row(number: u64) -> Row {
    Row { number, text: (number % 3 == 1).then(|| format!("{number:x}")) }
}

#[tokio::test]
async fn records_come_back_as_they_were_from_files_that_roll() {
    let folder = tempfile::tempdir().unwrap();
    let wide = |n: u64| Wide {
        at: Timestamp::from_millis(n as i64 - 9),
        until: (n % 2 == 1).then_some(Timestamp::from_millis(1 << 40)),
        colour: if n % 2 == 1 { Colour::Red } else { Colour::Green },
        share: if n == 7 { f64::INFINITY } else { n as f64 / 7.0 },
        rows: (0..n % 3).map(row).collect(),
        counts: BTreeMap::from([(n.to_string(), 255)]),
    };
    let records = Vec::from_iter((0..3000).map(wide));
    write(records.clone(), FileSink::parquet(folder.path()).roll_at(30_000)).await.unwrap();
    assert!(files(folder.path()).len() > 2);
    assert_eq!(read(FileSource::<Wide>::parquet(folder.path())).await.unwrap(), records);
}

#[tokio::test]
async fn a_source_goes_on_in_the_middle_of_a_file() {
    let (folder, vault, job) =
        (tempfile::tempdir().unwrap(), Vault::<Link>::new(), Job::new("test"));
    write((0..5000).map(row), FileSink::parquet(folder.path())).await.unwrap();
    chain(job.source("files", FileSource::<Row>::parquet(folder.path())).map(|it| it.number))
        .sink("vault", vault.sink());
    vault.stalled.set(true);
    let running =
        job.start(config(Mode::Passive).channel_bytes(2048).outbox_bytes(8192)).await.unwrap();
    until(|| running.report().records_in > 0).await;
    kill_each_task(&running).await;
    assert!(running.report().records_in < 5000 && running.report().failovers == 3);
    vault.stalled.set(false);
    within(running.wait()).await.unwrap();
    assert_eq!(vault.visible(), expected_chain(0..5000));
}

#[tokio::test]
async fn types_and_files_that_do_not_fit_are_explained() {
    #[derive(Clone, Debug, Serialize, Deserialize)]
    struct Small {
        number: u8,
    }
    #[derive(Clone, Serialize, Deserialize)]
    struct Mixed {
        value: Either<u8, String>,
    }
    let folder = tempfile::tempdir().unwrap();
    let error = write([Mixed { value: Either::Left(1) }], FileSink::parquet(folder.path()))
        .await
        .unwrap_err();
    assert_says(error, &["`value`", "enum with data"]);
    assert_says(
        write([1u8], FileSink::parquet(folder.path())).await.unwrap_err(),
        &["must be structs"],
    );

    write((250..260).map(row), FileSink::parquet(folder.path())).await.unwrap();
    assert_says(
        read(FileSource::<Small>::parquet(folder.path())).await.unwrap_err(),
        &[".parquet, row 7", "number"],
    );
    assert_says(
        read(FileSource::<Wide>::parquet(folder.path())).await.unwrap_err(),
        &["none of the columns at, until"],
    );
    let file = &files(folder.path())[0];
    let bytes = std::fs::read(file).unwrap();
    std::fs::write(file, &bytes[..bytes.len() - 3]).unwrap();
    assert_says(
        read(FileSource::<Row>::parquet(file)).await.unwrap_err(),
        &[".parquet", "cannot be read as Parquet"],
    );
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct One<T> {
    v: T,
}

/// The column `v` of a file that was made to show one oddity.
async fn sample<T: standfast::Data>(name: &str) -> standfast::Result<Vec<T>> {
    let path = format!("{}/tests/samples/parquet/{name}.parquet", env!("CARGO_MANIFEST_DIR"));
    Ok(read(FileSource::<One<T>>::parquet(path)).await?.into_iter().map(|it| it.v).collect())
}

#[tokio::test]
async fn times_of_96_bits_do_not_wrap_around() {
    let times = sample::<Timestamp>("int96").await.unwrap();
    assert_eq!(
        Vec::from_iter(times.iter().map(|it| it.as_millis() / 1000)),
        [1_588_748_889, 253_402_214_400, -11_676_096_000]
    );
}

#[tokio::test]
async fn rows_that_the_footer_does_not_count_are_read() {
    assert_eq!(sample::<i64>("no_count").await.unwrap(), [7, -3]);
}

#[tokio::test]
async fn a_number_is_read_into_any_type_that_holds_it() {
    assert_eq!(sample::<f64>("decimal").await.unwrap(), [12.5, -0.05]);
    assert_eq!(sample::<String>("decimal").await.unwrap(), ["12.50", "-0.05"]);
    assert_eq!(sample::<f32>("no_count").await.unwrap(), [7.0, -3.0]);
    assert_says(sample::<i64>("decimal").await.unwrap_err(), &["row 1", "12.5"]);
}

#[tokio::test]
async fn a_null_is_no_empty_list() {
    let folder = tempfile::tempdir().unwrap();
    write([One { v: Some(vec![1u32]) }, One { v: None }], FileSink::parquet(folder.path()))
        .await
        .unwrap();
    assert_says(
        read(FileSource::<One<Vec<u32>>>::parquet(folder.path())).await.unwrap_err(),
        &["row 2", "v"],
    );
}

#[tokio::test]
async fn characters_flags_and_times_in_seconds_keep_their_meaning() {
    async fn convert<A: standfast::Data, B: standfast::Data>(v: A) -> B {
        let folder = tempfile::tempdir().unwrap();
        write([One { v }], FileSink::parquet(folder.path())).await.unwrap();
        read(FileSource::<One<B>>::parquet(folder.path())).await.unwrap().remove(0).v
    }
    assert_eq!(convert::<_, char>('é').await, 'é');
    assert!(convert::<_, bool>(1i8).await);
    assert_eq!(convert::<_, String>(0.5).await, "0.5");

    let file = tempfile::NamedTempFile::new().unwrap();
    let seconds = std::sync::Arc::new(arrow_array::TimestampSecondArray::from(vec![1_588_748_889]));
    let rows = arrow_array::RecordBatch::try_from_iter([("v", seconds as _)]).unwrap();
    let mut writer =
        parquet::arrow::ArrowWriter::try_new(file.as_file(), rows.schema(), None).unwrap();
    writer.write(&rows).and_then(|()| writer.close()).unwrap();
    assert_eq!(
        read(FileSource::<One<Timestamp>>::parquet(file.path())).await.unwrap()[0].v.as_millis(),
        1_588_748_889_000
    );
}
