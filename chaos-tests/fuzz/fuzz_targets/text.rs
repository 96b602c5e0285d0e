//! CSV and JSON Lines. Reading must end, and must give the same from every position.
#![no_main]

use serde::{Deserialize, Serialize};
use standfast::{Batch, CsvSource, JsonLinesSource, Source, block_on};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Row {
    a: String,
    b: Option<i8>,
}

/// Reads to the end or to an error, opening the source again for each batch if `reopen`.
async fn read(source: &impl Source<Record = Row>, reopen: bool) -> Option<Vec<Row>> {
    let part = standfast::internal::part(0, 1);
    let (mut reader, mut rows) = (source.open(Default::default(), part).await.ok()?, Vec::new());
    loop {
        let mut batch = Batch::new(1);
        let position = source.read(&mut reader, &mut batch).await.ok()?;
        rows.extend(batch.records().cloned());
        if batch.has_ended() {
            return Some(rows);
        }
        if reopen {
            reader = source.open(position, part).await.ok()?;
        }
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    let (csv, json) = (CsvSource::new(file.path()), JsonLinesSource::new(file.path()));
    assert_eq!(block_on(read(&csv, false)), block_on(read(&csv, true)));
    assert_eq!(block_on(read(&json, false)), block_on(read(&json, true)));
});
