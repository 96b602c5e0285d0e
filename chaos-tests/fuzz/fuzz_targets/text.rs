//! CSV, JSON Lines and logs. Reading must end, and must give the same from every position.
#![no_main]

use serde::{Deserialize, Serialize};
use standfast::{Batch, CsvSource, FollowedFile, JsonLinesSource, Source, block_on};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Row {
    a: String,
    b: Option<i8>,
}

/// Reads to the end, an error or the `last` record, opening the source again for each batch if `reopen`.
async fn read<S: Source>(
    source: &S,
    reopen: bool,
    last: Option<&S::Record>,
) -> Option<Vec<S::Record>>
where
    S::Record: PartialEq,
{
    let part = standfast::internal::part(0, 1);
    let (mut reader, mut rows) = (source.open(Default::default(), part).await.ok()?, Vec::new());
    loop {
        let mut batch = Batch::new(1);
        let position = source.read(&mut reader, &mut batch).await.ok()?;
        rows.extend(batch.records().cloned());
        if batch.has_ended() || last.is_some_and(|last| batch.records().any(|it| it == last)) {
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
    let (csv, json) =
        (CsvSource::<Row>::new(file.path()), JsonLinesSource::<Row>::new(file.path()));
    assert_eq!(block_on(read(&csv, false, None)), block_on(read(&csv, true, None)));
    assert_eq!(block_on(read(&json, false, None)), block_on(read(&json, true, None)));

    std::fs::write(&file, [bytes, b"\nthe end\n"].concat()).unwrap();
    let (log, last) = (FollowedFile::lines(file.path()), "the end".to_owned());
    assert_eq!(block_on(read(&log, false, Some(&last))), block_on(read(&log, true, Some(&last))));
});
