//! Many files in, and many out.

use std::io::Write;
use std::path::{Path, PathBuf};

use standfast::{Config, FileSink, FileSource, Job, Mode, Poison};

use crate::file_support::{Row, files, read, write};
use crate::support::*;

fn gzip(text: &str) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

fn zstd(text: &str) -> Vec<u8> {
    ruzstd::encoding::compress_to_vec(text.as_bytes(), ruzstd::encoding::CompressionLevel::Fastest)
}

/// Makes a file appear whole.
fn put(folder: &Path, name: &str, bytes: impl AsRef<[u8]>) {
    std::fs::create_dir_all(folder.join(name).parent().unwrap()).unwrap();
    std::fs::write(folder.join(".draft"), bytes).unwrap();
    std::fs::rename(folder.join(".draft"), folder.join(name)).unwrap();
}

fn lines(numbers: std::ops::Range<u64>) -> String {
    numbers.map(|number| format!("{number}\n")).collect()
}

fn texts(folder: &Path) -> Vec<String> {
    files(folder).iter().map(|file| std::fs::read_to_string(file).unwrap()).collect()
}

#[tokio::test]
async fn a_glob_a_folder_and_a_file_are_read_in_order_of_name_however_they_are_compressed() {
    let scratch = tempfile::tempdir().unwrap();
    let folder = scratch.path().join("in[1]");
    let skippable = [0x50, 0x2a, 0x4d, 0x18, 1, 0, 0, 0, 7];
    put(&folder, "b.jsonl.GZ", [gzip("2\n"), gzip("3\n")].concat());
    put(&folder, "a.jsonl", "1");
    put(&folder, "c/d.jsonl.zst", [zstd("4\n"), skippable.into(), zstd("5\n")].concat());
    put(&folder, "e.jsonl", "");
    for hidden in ["_SUCCESS", ".a.jsonl", "_temporary/x.jsonl"] {
        put(&folder, hidden, "no");
    }
    for (place, expected) in [
        ("", &[1, 2, 3, 4, 5][..]),
        ("*.jsonl*", &[1, 2, 3]),
        ("**/*.zst", &[4, 5]),
        ("a.jsonl", &[1]),
    ] {
        assert_eq!(
            read(FileSource::<u8>::json_lines(folder.join(place))).await.unwrap(),
            expected,
            "{place}"
        );
    }
}

#[tokio::test]
async fn files_that_are_absent_damaged_or_there_twice_are_named() {
    let (whole, packed) = (gzip(&lines(0..100)), zstd(&lines(0..100)));
    let mut flipped = packed.clone();
    *flipped.last_mut().unwrap() ^= 1;
    type Files<'a> = &'a [(&'a str, &'a [u8])];
    let cases: [(Files<'_>, &[&str]); 7] = [
        (&[], &["*", "no file to read"]),
        (&[("a.gz", &whole[..whole.len() - 9])], &["a.gz"]),
        (&[("a.gz", b"1\n2\n3\n4\n5\n6\n")], &["a.gz", "gzip"]),
        (&[("a.zst", &packed[..packed.len() - 9])], &["a.zst", "zstd"]),
        (&[("a.zst", &flipped)], &["a.zst", "checksum"]),
        (&[("a", &whole)], &["a:1", ".gz"]),
        (&[("a", b"1"), ("a.gz", &whole)], &["a.gz", "keep one"]),
    ];
    for (files, parts) in cases {
        let folder = tempfile::tempdir().unwrap();
        files.iter().for_each(|(name, bytes)| put(folder.path(), name, bytes));
        assert_says(
            read(FileSource::<u8>::json_lines(folder.path().join("*"))).await.unwrap_err(),
            parts,
        );
    }
}

#[tokio::test]
async fn a_watched_folder_gives_each_file_once_through_failovers_and_a_restart() {
    let (scratch, vault) = (tempfile::tempdir().unwrap(), Vault::<Link>::new());
    let folder = scratch.path().join("in");
    let job = || {
        let job = Job::new("test");
        chain(job.source("files", FileSource::json_lines(&folder).watch(ms(5))))
            .sink("vault", vault.sink());
        job
    };
    let config = || {
        config(Mode::Passive)
            .store(scratch.path().join("store"))
            .channel_bytes(2048)
            .outbox_bytes(8192)
    };
    // The sink holds the source up in the middle of a compressed file.
    put(&folder, "m.gz", gzip(&lines(0..5000)));
    vault.stalled.set(true);
    let running = job().start(config()).await.unwrap();
    until(|| running.report().records_in > 0).await;
    kill_each_task(&running).await;
    assert!(running.report().records_in < 5000 && running.report().failovers == 3);
    vault.stalled.set(false);
    put(&folder, "z", lines(5000..6000));
    vault.holds(6000).await;
    within(running.stop()).await.unwrap();

    // One is compressed, one is gone, and a new one sorts before both.
    put(&folder, "z.zst", zstd(&lines(5000..6000)));
    ["z", "m.gz"].iter().for_each(|name| std::fs::remove_file(folder.join(name)).unwrap());
    put(&folder, "a", lines(6000..7000));
    let running = job().start(config().parallelism(2)).await.unwrap();
    vault.holds(7000).await;
    put(&folder, "a", lines(6000..7001));
    assert_says(
        within(running.wait()).await.unwrap_err(),
        &["in/a", "had 5000 bytes", "appear whole"],
    );
    assert_eq!(sorted(vault.visible()), expected_chain(0..7000));
}

#[tokio::test]
async fn a_bounded_job_knows_its_progress() {
    let (folder, vault, job) =
        (tempfile::tempdir().unwrap(), Vault::<u64>::new(), Job::new("test"));
    put(folder.path(), "a.gz", gzip(&lines(0..20_000)));
    put(folder.path(), "b.gz", gzip(&lines(0..20_000)));
    job.source("files", FileSource::json_lines(folder.path())).sink("vault", vault.sink());
    vault.stalled.set(true);
    let running = job.start(Config::new().channel_bytes(8192)).await.unwrap();
    let read = plateau(|| running.report().records_in).await as f64 / 40_000.0;
    let is_near = |share: f64| 0.7 * read < share && share < 1.1 * read;
    until(|| running.snapshot().progress.is_some_and(is_near)).await;
    assert!(read < 0.5);
}

#[tokio::test]
async fn csv_has_a_header_in_each_file_and_keeps_text_from_being_a_formula() {
    let (plain, guarded) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let rows = [
        serde_json::json!({ "a": "=1+1", "b": -5 }),
        serde_json::json!({ "a": " @x,\"y\"" }),
        serde_json::json!([1]),
        serde_json::json!({ "a": "x;=2", "b": null, "c": [1, 2] }),
    ];
    let letters =
        write(rows.clone(), FileSink::csv(plain.path()).null("NA").raw_cells()).await.unwrap();
    assert!(letters.len() == 1 && letters[0].cause.contains("a struct or a map"), "{letters:?}");
    assert_eq!(
        texts(plain.path()),
        ["a,b\n=1+1,-5\n\" @x,\"\"y\"\"\",NA\n", "a,b,c\nx;=2,NA,\"[1,2]\"\n"]
    );
    let decimal = serde_json::json!({ "a": "-12.50", "b": "-1+1" });
    write(rows.into_iter().chain([decimal]), FileSink::csv(guarded.path())).await.unwrap();
    let texts = texts(guarded.path()).concat();
    assert_says(texts, &["\n'=1+1,-5\n", "\"' @x,", "\"x;=2\",", "\n-12.50,'-1+1"]);
}

#[tokio::test]
async fn any_value_stays_one_folder_below_the_sinks_own() {
    let scratch = tempfile::tempdir().unwrap();
    let values =
        ["../../up", "/root", "", ".", "a b\n\0%", "é", &"long".repeat(70)].map(String::from);
    let sink = FileSink::json_lines(scratch.path().join("out")).partition_by("_v", String::clone);
    let letters = write(values.clone(), sink).await.unwrap();
    assert!(letters.len() == 1 && letters[0].cause.contains("over 255 bytes"), "{letters:?}");
    let folder = |file: PathBuf| {
        file.parent().unwrap().strip_prefix(scratch.path()).unwrap().display().to_string()
    };
    let expected = ["", "%2Froot", "%C3%A9", ".", "..%2F..%2Fup", "a%20b%0A%00%25"]
        .map(|it| format!("out/%5Fv={it}"));
    assert_eq!(Vec::from_iter(files(scratch.path()).into_iter().map(folder)), expected);
    assert_eq!(
        sorted(read(FileSource::<String>::json_lines(scratch.path())).await.unwrap()),
        sorted(values[..6].into())
    );
}

#[tokio::test]
async fn files_roll_by_size_and_keep_their_order() {
    let folder = tempfile::tempdir().unwrap();
    let rows = Vec::from_iter((1000..2000).map(|number| Row { number, text: None }));
    write(rows.clone(), FileSink::csv(folder.path()).roll_at(612)).await.unwrap();
    assert_eq!(Vec::from_iter(texts(folder.path()).iter().map(String::len)), [612; 10]);
    assert_eq!(read(FileSource::<Row>::csv(folder.path())).await.unwrap(), rows);
}

#[tokio::test]
async fn records_that_several_threads_encode_and_parse_keep_their_order_and_bad_ones_their_place() {
    let text = |number| if number % 9000 == 1 { "long".repeat(70) } else { "a,\n".repeat(20) };
    let rows = Vec::from_iter((0..30_000).map(|number| Row { number, text: Some(text(number)) }));
    let third = |row: &Row| match row.text.as_ref().filter(|it| it.starts_with("long")) {
        Some(too_long) => too_long.clone(),
        None => (row.number % 3).to_string(),
    };
    let folder = tempfile::tempdir().unwrap();
    let sink = FileSink::json_lines(folder.path()).partition_by("third", third);
    assert_eq!(write(rows.clone(), sink).await.unwrap().len(), 4);
    let mut expected = Vec::from_iter(rows.into_iter().filter(|row| row.number % 9000 != 1));
    expected.sort_by_key(|row| row.number % 3);
    assert!(read(FileSource::<Row>::json_lines(folder.path())).await.unwrap() == expected);

    // Each row of this one has two lines, and a failover comes while batches are read ahead.
    let row = |number| format!("{},\"a,\nb\"\n", if number % 9000 == 1 { -1 } else { number });
    put(
        folder.path(),
        "in.csv",
        "number,text\n".to_owned() + &String::from_iter((0..30_000).map(row)),
    );
    let (job, vault) = (Job::new("test"), Vault::<Link>::new());
    let rows = job.source("rows", FileSource::<Row>::csv(folder.path().join("in.csv")));
    chain(rows.map(|row| row.number)).sink("vault", vault.sink());
    let letters = job.dead_letters().output("letters");
    let config = config(Mode::Passive).poison(Poison::DeadLetter);
    vault.stalled.set(true);
    let running = job.start(config.channel_bytes(16 << 10).outbox_bytes(64 << 10)).await.unwrap();
    until(|| running.report().records_in > 100).await;
    within(running.faults().kill_primary("rows")).await.unwrap();
    assert!(running.report().records_in < 30_000);
    vault.stalled.set(false);
    let (letters, report) =
        within(async { tokio::try_join!(letters.into_vec(), running.wait()) }).await.unwrap();
    assert_eq!(report.failovers, 1);
    let lines = letters.iter().map(|letter| letter.position.rsplit_once(':').unwrap().1);
    assert_eq!(Vec::from_iter(lines), ["4", "18004", "36004", "54004"]);
    assert!(sorted(vault.visible()) == expected_chain((0..30_000).filter(|it| it % 9000 != 1)));
}

#[tokio::test]
async fn a_file_that_rolls_by_time_stays_open_through_checkpoints_failovers_and_a_rollback() {
    for mode in [Mode::Passive, Mode::None] {
        let (scratch, tap) = (tempfile::tempdir().unwrap(), Tap::default());
        let out = scratch.path().join("out");
        let start = |period| {
            let job = Job::new("test");
            let sink = FileSink::json_lines(&out)
                .roll_every(period)
                .partition_by("odd", |it: &Link| (it.0 % 2).to_string());
            chain(job.source("numbers", tap.clone())).sink("files", sink);
            job.start(config(mode).store(scratch.path().join("store")))
        };
        let running = start(ms(3_600_000)).await.unwrap();
        for limit in [100, 200, 300] {
            tap.open_to(limit);
            until(|| running.report().records_in == limit).await;
            within(running.checkpoint()).await.unwrap();
            kill_each_task(&running).await;
        }
        assert!(
            files(&out).is_empty() && running.report().failovers + running.report().rollbacks >= 9
        );
        within(running.stop()).await.unwrap();
        assert_eq!(files(&out).len(), 2);

        let _running = start(ms(100)).await.unwrap();
        tap.open_to(400);
        until(|| texts(&out).concat().lines().count() == 400).await;
        assert_eq!(
            sorted(read(FileSource::<Link>::json_lines(&out)).await.unwrap()),
            expected_chain(0..400)
        );
    }
}

#[tokio::test]
async fn a_panic_while_a_line_is_parsed_fails_the_job_with_its_message() {
    #[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
    #[serde(from = "u64")]
    struct Odd(u64);
    impl From<u64> for Odd {
        fn from(number: u64) -> Self {
            assert!(number % 2 == 1, "{number} is even");
            Self(number)
        }
    }
    let folder = tempfile::tempdir().unwrap();
    put(folder.path(), "a.jsonl", lines(41..43));
    assert_says(
        read(FileSource::<Odd>::json_lines(folder.path())).await.unwrap_err(),
        &["42 is even"],
    );
}

#[tokio::test]
async fn columns_are_read_from_the_names_of_folders() {
    #[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
    struct Sale {
        shop: Option<String>,
        year: u16,
        amount: i32,
    }
    let expected = [(Some("007"), 1), (None, 2), (Some("a/b c"), 3)].map(|(shop, amount)| Sale {
        shop: shop.map(Into::into),
        year: 2026,
        amount,
    });
    let (csv, json) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    for (amount, shop) in (1..).zip(["007", "__HIVE_DEFAULT_PARTITION__", "a%2Fb%20c"]) {
        put(
            csv.path(),
            &format!("Year=2026/shop={shop}/part-0.csv"),
            format!("amount\n{amount}\n"),
        );
        put(
            json.path(),
            &format!("year=2026/shop={shop}/part-0.json"),
            format!("{{\"amount\":{amount}}}\n"),
        );
    }
    assert_eq!(read(FileSource::<Sale>::csv(csv.path())).await.unwrap(), expected);
    assert_eq!(read(FileSource::<Sale>::json_lines(json.path())).await.unwrap(), expected);
}

#[tokio::test]
async fn zeros_after_the_end_of_a_gzip_file_are_padding_and_other_bytes_are_damage() {
    let folder = tempfile::tempdir().unwrap();
    put(folder.path(), "a.gz", [gzip("1\n"), gzip("2\n"), vec![0; 512]].concat());
    assert_eq!(read(FileSource::<u8>::json_lines(folder.path())).await.unwrap(), [1, 2]);
    put(folder.path(), "a.gz", [gzip("1\n"), vec![0; 512], b"2\n".into()].concat());
    assert_says(read(FileSource::<u8>::json_lines(folder.path())).await.unwrap_err(), &["a.gz"]);
}

#[tokio::test]
async fn another_file_under_the_name_of_one_that_was_read_is_never_passed_over() {
    for (name, bytes, restarts) in [
        ("batch.jsonl", b"3\n4\n".into(), false),
        ("batch.jsonl.gz", gzip("3\n4\n"), false),
        ("batch.jsonl", b"3\n4\n".into(), true),
    ] {
        let (scratch, vault) = (tempfile::tempdir().unwrap(), Vault::<u8>::new());
        let folder = scratch.path().join("in");
        let start = async || {
            let job = Job::new("test");
            job.source("files", FileSource::json_lines(&folder).watch(ms(5)))
                .sink("vault", vault.sink());
            job.start(config(Mode::Passive).store(scratch.path().join("store"))).await
        };
        put(&folder, "batch.jsonl", "1\n2\n");
        let mut running = start().await.unwrap();
        vault.holds(2).await;
        if restarts {
            running.request_stop();
            within(running.wait()).await.unwrap();
        }
        std::fs::remove_file(folder.join("batch.jsonl")).unwrap();
        put(&folder, name, bytes);
        let outcome = async {
            if restarts {
                running = start().await?;
            }
            tokio::select! {
            ended = running.wait() => ended.map(drop),
            () = vault.holds(4) => Ok(()),
            }
        };
        match outcome.await {
            Ok(()) => assert_eq!(vault.visible(), [1, 2, 3, 4]),
            Err(error) => assert_says(error, &["in/batch.jsonl"]),
        }
    }
}

#[tokio::test]
async fn the_last_day_of_the_calendar_is_read_and_written_as_a_time() {
    #[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
    struct Valid {
        until: standfast::Timestamp,
    }
    let (from, to) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    put(from.path(), "a.csv", "until\n9999-12-31 00:00:00\n9999-12-31T23:59:59.999Z\n");
    let rows = read(FileSource::<Valid>::csv(from.path())).await.unwrap();
    assert_eq!(
        Vec::from_iter(rows.iter().map(|it| it.until.as_millis())),
        [253_402_214_400_000, 253_402_300_799_999]
    );
    write(rows, FileSink::csv(to.path())).await.unwrap();
    assert_eq!(texts(to.path()), ["until\n9999-12-31T00:00:00Z\n9999-12-31T23:59:59.999Z\n"]);
}

#[tokio::test]
async fn files_are_read_in_the_byte_order_of_their_whole_names() {
    let folder = tempfile::tempdir().unwrap();
    put(folder.path(), "day-2/1.jsonl", "1");
    put(folder.path(), "day/1.jsonl", "2");
    put(folder.path(), "day0.jsonl", "3");
    assert_eq!(read(FileSource::<u8>::json_lines(folder.path())).await.unwrap(), [1, 2, 3]);
}

#[tokio::test]
async fn quotes_after_backslashes_are_read_on_request_and_never_guessed_at() {
    let (folder, text) = (tempfile::tempdir().unwrap(), |rows: Vec<Row>| {
        Vec::from_iter(rows.into_iter().filter_map(|it| it.text))
    });
    put(
        folder.path(),
        "spark.csv",
        "text,number\n\"12\\\"\",1\nplain,2\n\"a \\\"b\\\", \\\\\",3\n",
    );
    put(folder.path(), "plain.csv", "number,text\n1,\"C:\\dir\\\" \n");
    let source = |name| FileSource::<Row>::csv(folder.path().join(name));
    assert_says(
        read(source("spark.csv")).await.unwrap_err(),
        &["spark.csv:2", "backslash_escapes"],
    );
    assert_eq!(
        text(read(source("spark.csv").backslash_escapes()).await.unwrap()),
        ["12\"", "plain", "a \"b\", \\"]
    );
    assert_eq!(text(read(source("plain.csv")).await.unwrap()), ["C:\\dir\\"]);
}
