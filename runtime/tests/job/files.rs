//! Files as people save them, and the file sink through crashes.

use std::path::Path;

use serde::{Deserialize, Serialize};
use standfast::{
    Config, CsvSource, Data, DeadLetter, Job, JsonLinesSink, JsonLinesSource, Mode, Poison, Source,
    Watermarks,
};

use crate::support::*;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Sale {
    item_name: String,
    count: u32,
}

fn sales() -> Vec<Sale> {
    [("tea", 2), ("jam, red", 30)]
        .map(|(name, count)| Sale { item_name: name.into(), count })
        .into()
}

async fn read<S: Source>(
    bytes: impl AsRef<[u8]>,
    source: fn(std::path::PathBuf) -> S,
    poison: Poison,
) -> standfast::Result<(Vec<S::Record>, Vec<DeadLetter>)> {
    let (folder, job) = (tempfile::tempdir().unwrap(), Job::new("test"));
    let path = folder.path().join("sales.txt");
    std::fs::write(&path, bytes).unwrap();
    let records = job.source("sales", source(path)).output("records");
    let letters = job.dead_letters().output("letters");
    let _running = job.start(Config::new().poison(poison)).await?;
    tokio::try_join!(records.into_vec(), letters.into_vec())
}

#[tokio::test]
async fn csv_as_people_save_it_reads_like_a_clean_file() {
    for text in [
        "item_name,count\ntea,2\n\"jam, red\",30\n",
        "\u{feff}item_name,count\r\ntea,2\r\n\"jam, red\",30",
        "item_name,count\rtea,2\r\"jam, red\",30\r",
        "item_name;count\ntea;2\njam, red;30\n",
        "count\tnote\titem_name\n2\t\"two\nlines\"\ttea\n30\t5\" jar\tjam, red\n",
        " Item Name , COUNT \n tea , 2 \n\n,\n\"jam, red\",30\n\n\n",
        "Sales, by count\nMarch\n\nitem_name,count,,\ntea,2,,\nitem_name,count,,\n\"jam, red\",30\n",
        "sep=;\nitem_name;count\ntea;2\n\"jam, red\";\"30\"\n",
    ] {
        let (records, _) = read(text, CsvSource::<Sale>::new, Poison::Fail).await.expect(text);
        assert_eq!(records, sales(), "{text:?}");
    }
}

#[tokio::test]
async fn bad_csv_gets_a_message_with_file_line_and_cause() {
    let cases: [(&[u8], &[&str]); 9] = [
        (b"item_name,count\n\"a\nb\",2\n\ntea,two\n", &["sales.txt:5", "`count`", "two"]),
        (b"item_name,count\ntea\n", &["sales.txt:2", "1 fields", "has 2"]),
        (b"item_name,count\ntea,2,5\n", &["sales.txt:2", "3 fields"]),
        (b"item_name,amount\ntea,2\n", &["sales.txt:2", "no column `count`"]),
        (b"a,b\n1,2\n", &["sales.txt:1", "no header", "item_name, count"]),
        (b"item_name,count,Count\ntea,1,2\n", &["sales.txt:1", "`count` twice"]),
        (b"item_name,count\n\"tea,2\njam,3\n", &["sales.txt:2", "quote is not closed"]),
        (b"item_name,count\ncaf\xe9,2\n", &["sales.txt:2", "not UTF-8"]),
        (b"\xff\xfei\0t\0", &["sales.txt:1", "UTF-16"]),
    ];
    for (bytes, parts) in cases {
        assert_says(read(bytes, CsvSource::<Sale>::new, Poison::Fail).await.unwrap_err(), parts);
    }
}

#[tokio::test]
async fn a_quote_that_is_never_closed_costs_one_row() {
    let text = "item_name;count\n\"broken;1\ntea;2\njam, red;30\n";
    let (records, letters) = read(text, CsvSource::<Sale>::new, Poison::DeadLetter).await.unwrap();
    assert_eq!((records, letters.len()), (sales(), 1));
}

const TEA: &str = r#"{"item_name":"tea","count":2}"#;
const JAM: &str = r#"{"count":30,"item_name":"jam, red"}"#;

#[tokio::test]
async fn json_lines_as_people_save_them_read_like_a_clean_file() {
    for text in [format!("{TEA}\n{JAM}\n"), format!("\u{feff}{TEA}\r\n\r\n  \r\n{JAM}")] {
        assert_eq!(
            read(text, JsonLinesSource::<Sale>::new, Poison::Fail).await.unwrap().0,
            sales()
        );
    }
    assert_eq!(read("", JsonLinesSource::<Sale>::new, Poison::Fail).await.unwrap().0, []);
}

#[tokio::test]
async fn an_undecodable_line_is_set_aside_with_its_position_or_fails_the_job() {
    let text =
        format!("{TEA}\n{{\"count\":\n{}\n{}\n{JAM}\n", "x".repeat(17 << 20), "[".repeat(100_000));
    let (records, letters) =
        read(&text, JsonLinesSource::<Sale>::new, Poison::DeadLetter).await.unwrap();
    assert_eq!((records, letters.len()), (sales(), 3));
    for (letter, line) in letters.iter().zip(2..) {
        assert_says(&letter.position, &[&format!("sales.txt:{line}")]);
    }
    assert_eq!(letters[0].record, "{\"count\":");
    assert_says(&letters[1].cause, &["16 MiB"]);
    let error = read(&text, JsonLinesSource::<Sale>::new, Poison::Fail).await.unwrap_err();
    assert_says(error, &["`sales`", "sales.txt:2", "EOF"]);
}

#[tokio::test]
async fn an_overlong_line_costs_only_itself_under_any_line_ending() {
    // The second length puts the line's break across two reads.
    for (ending, length) in [("\r", 17 << 20), ("\r\n", (32 << 20) - 1)] {
        let text = [&"x".repeat(length), TEA, "oops", JAM].join(ending);
        let (records, letters) =
            read(text, JsonLinesSource::<Sale>::new, Poison::DeadLetter).await.unwrap();
        let lines = letters.iter().map(|it| it.position.rsplit(':').next().unwrap());
        assert_eq!((records, lines.collect()), (sales(), vec!["1", "3"]), "{ending:?}");
    }
}

#[tokio::test]
async fn line_breaks_within_quotes_are_counted_under_any_line_ending() {
    for ending in ["\n", "\r", "\r\n"] {
        let text = ["item_name,count", "\"a", "b\",2", "tea,two"].join(ending);
        let error = read(text, CsvSource::<Sale>::new, Poison::Fail).await.unwrap_err();
        assert_says(error, &["sales.txt:4"]);
    }
}

fn published<T: Data>(folder: &Path) -> Vec<T> {
    let names = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let files = sorted(names.filter(|it| it.extension().is_some_and(|it| it == "jsonl")).collect());
    let text: String = files.iter().map(|file| std::fs::read_to_string(file).unwrap()).collect();
    assert!(text.is_empty() || text.ends_with('\n'));
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn write_numbers(path: &Path, numbers: std::ops::Range<u64>) {
    std::fs::write(path, numbers.map(|number| format!("{number}\n")).collect::<String>()).unwrap();
}

#[tokio::test]
async fn store_input_and_output_that_do_not_belong_together_are_exact_or_refused() {
    let root = tempfile::tempdir().unwrap();
    let at = |name: &str| root.path().join(name);
    let run = async |input: &str, output: &str, store: &str, timed: bool| {
        let job = Job::new("test");
        let mut numbers = job.source("numbers", JsonLinesSource::new(at(input)));
        if timed {
            numbers = numbers.event_time(Watermarks::ordered(), |_| Default::default());
        }
        chain(numbers).sink("files", JsonLinesSink::new(at(output)));
        job.start(Config::new().store(at(store))).await?.wait().await
    };
    write_numbers(&at("in"), 0..100);
    run("in", "out", "store", false).await.unwrap();
    run("in", "timed-out", "timed-store", true).await.unwrap();
    copy_folder(&at("store"), &at("stale"));
    write_numbers(&at("in"), 0..200);
    run("in", "out", "store", false).await.unwrap();

    write_numbers(&at("other"), 1..300);
    write_numbers(&at("short"), 0..50);
    for (input, output, store, timed, says) in [
        ("other", "out", "store", false, "does not begin with them"),
        ("short", "out", "store", false, "does not begin with them"),
        ("absent", "out", "store", false, "absent"),
        ("in", "out", "fresh", false, "another store"),
        ("in", "out", "stale", false, "later output"),
        ("in", "elsewhere", "store", false, "not to this folder"),
        ("in", "timed-out", "timed-store", true, "has grown"),
    ] {
        assert_says(run(input, output, store, timed).await.unwrap_err(), &[says]);
    }
    run("in", "out", "store", false).await.unwrap();
    assert_eq!(published::<Link>(&at("out")), expected_chain(0..200));
}

fn file_job(tap: &Tap, folder: &Path) -> Job {
    let job = Job::new("test");
    chain(job.source("numbers", tap.clone())).sink("files", JsonLinesSink::new(folder));
    job
}

#[tokio::test]
async fn a_copy_of_the_store_from_before_a_restart_is_refused_though_rollbacks_are_accepted() {
    for restarts in [1, 3] {
        let (root, tap) = (tempfile::tempdir().unwrap(), Tap::default());
        let at = |name: &str| root.path().join(name);
        let config = |store| Config::new().store(at(store)).accept_rollback(true);
        tap.end();
        for run in 0..=restarts {
            let job = file_job(tap.open_to(100 * (run + 1)), &at("out"));
            within(job.start(config("store")).await.unwrap().wait()).await.unwrap();
            if run == 0 {
                copy_folder(&at("store"), &at("copy"));
            }
        }
        let refused = failure(file_job(&tap, &at("out")), config("copy")).await;
        assert_says(refused, &["copy of the store", "use the latest store"]);
        let all = expected_chain(0..100 * (restarts + 1));
        assert_eq!(published::<Link>(&at("out")), all);

        let elsewhere = file_job(&tap, &at("new")).start(config("copy")).await.unwrap();
        within(elsewhere.wait()).await.unwrap();
        assert_eq!(published::<Link>(&at("new")), all[100..]);
    }
}

#[tokio::test]
async fn a_savepoint_whose_files_have_gone_is_restored_if_rollbacks_are_accepted() {
    for folder in ["out", "new"] {
        let (root, tap) = (tempfile::tempdir().unwrap(), Tap::default());
        let at = |name: &str| root.path().join(name);
        let config = Config::new().store(at("store")).checkpoint_interval(ms(600_000));
        let config = config.alignment(standfast::Alignment::Aligned);
        let running = file_job(tap.open_to(50), &at("out")).start(config.clone()).await.unwrap();
        until(|| running.report().records_in == 50).await;
        running.savepoint("fifty").await.unwrap();
        running.stop().await.unwrap();
        assert_eq!(published::<Link>(&at("out")), expected_chain(0..50));
        for file in std::fs::read_dir(at("out")).unwrap().map(|entry| entry.unwrap().path()) {
            if file.extension().is_some_and(|it| it == "jsonl") {
                std::fs::remove_file(file).unwrap();
            }
        }

        let (job, config) = (|| file_job(&tap, &at(folder)), config.restore_savepoint("fifty"));
        tap.open_to(80).end();
        assert_says(failure(job(), config.clone()).await, &["accept_rollback"]);
        within(job().start(config.accept_rollback(true)).await.unwrap().wait()).await.unwrap();
        assert_eq!(published::<Link>(&at(folder)), expected_chain(0..80)[50..], "{folder}");
    }
}

/// The file sink, until its call of a certain number, which does its work or not and then hangs.
struct Dying {
    sink: JsonLinesSink,
    calls: Counter,
    last_step: u64,
    dead: Flag,
}

impl Dying {
    async fn step<R>(&self, call: impl Future<Output = R>) -> R {
        let die = async || {
            if self.calls.add(1) == self.last_step {
                self.dead.set(true);
                std::future::pending::<()>().await;
            }
        };
        die().await;
        let outcome = call.await;
        die().await;
        outcome
    }
}

impl standfast::Sink<Link> for Dying {
    type Writer = <JsonLinesSink as standfast::Sink<Link>>::Writer;
    type Token = ();

    async fn open(
        &self,
        recovery: &standfast::Recovery,
    ) -> Result<Self::Writer, standfast::Failure> {
        standfast::Sink::<Link>::open(&self.sink, recovery).await
    }

    async fn write(
        &self,
        file: &mut Self::Writer,
        records: standfast::Records<Link>,
    ) -> Result<(), standfast::Failure> {
        self.step(self.sink.write(file, records)).await
    }

    async fn prepare(
        &self,
        file: &mut Self::Writer,
        batch: standfast::BatchId,
    ) -> Result<(), standfast::Failure> {
        self.step(standfast::Sink::<Link>::prepare(&self.sink, file, batch)).await
    }

    async fn commit(
        &self,
        file: &mut Self::Writer,
        batch: standfast::BatchId,
        (): &(),
    ) -> Result<(), standfast::Failure> {
        self.step(standfast::Sink::<Link>::commit(&self.sink, file, batch, &())).await
    }
}

#[tokio::test]
async fn the_file_sink_may_die_before_or_after_any_step() {
    for last_step in 1..=12 {
        let (folder, tap, disk, dead) =
            (tempfile::tempdir().unwrap(), Tap::default(), Disk::default(), Flag::default());
        let start = async |last_step| {
            let (job, sink) = (Job::new("test"), JsonLinesSink::new(folder.path()));
            let dying = Dying { sink, calls: Counter::default(), last_step, dead: dead.clone() };
            chain(job.source("numbers", tap.clone())).sink("files", dying);
            disk.start(job, config(Mode::Passive).checkpoint_interval(ms(5))).await.unwrap()
        };
        let (running, mut total) = (start(last_step).await, 0);
        while !dead.is_set() {
            total += 10;
            tap.open_to(total);
            until(|| dead.is_set() || published::<Link>(folder.path()).len() == total as usize)
                .await;
        }
        drop(running);
        let so_far = published::<Link>(folder.path());
        assert_eq!(so_far, expected_chain(0..so_far.len() as u64));
        tap.end();
        within(start(0).await.wait()).await.unwrap();
        assert_eq!(published::<Link>(folder.path()), expected_chain(0..total), "step {last_step}");
        let hidden = std::fs::read_dir(folder.path()).unwrap().map(|it| it.unwrap().file_name());
        assert_eq!(hidden.filter(|name| name.to_string_lossy().ends_with(".pending")).count(), 0);
    }
}

#[tokio::test]
async fn the_file_sink_does_not_make_a_file_for_each_entry() {
    let (folder, job) = (tempfile::tempdir().unwrap(), Job::new("test"));
    let (input, numbers) = job.input("numbers");
    numbers.sink("files", JsonLinesSink::new(folder.path()));
    let (running, start) = (job.start(Config::new()).await.unwrap(), std::time::Instant::now());
    for number in 0..200u64 {
        input.send(number).await.unwrap();
        until(|| running.report().records_in > number).await;
    }
    input.close();
    within(running.wait()).await.unwrap();
    assert_eq!(published::<u64>(folder.path()), (0..200).collect::<Vec<_>>());
    let files = std::fs::read_dir(folder.path()).unwrap().count() as u128;
    assert!(files <= 3 + start.elapsed().as_millis() / 100, "{files} files");
}

#[tokio::test]
async fn a_restore_that_the_sink_refuses_costs_no_checkpoint() {
    let (root, tap) = (tempfile::tempdir().unwrap(), Tap::default());
    let config = Config::new().store(root.path().join("store"));
    let job = || file_job(&tap, &root.path().join("out"));
    let running = job().start(config.clone().checkpoint_interval(ms(10))).await.unwrap();
    running.savepoint("empty").await.unwrap();
    tap.open_to(50);
    until(|| published::<Link>(&root.path().join("out")).len() == 50).await;
    running.stop().await.unwrap();
    assert_says(failure(job(), config.clone().restore_savepoint("empty")).await, &["later output"]);
    tap.open_to(100).end();
    within(job().start(config).await.unwrap().wait()).await.unwrap();
    assert_eq!(published::<Link>(&root.path().join("out")), expected_chain(0..100));
}

#[tokio::test]
async fn folders_that_are_in_other_use_are_refused() {
    let (root, job) = (tempfile::tempdir().unwrap(), Job::new("test"));
    let numbers = job.source("numbers", Tap::default());
    numbers.clone().sink("first", JsonLinesSink::new(root.path().join("out")));
    numbers.sink("second", JsonLinesSink::new(root.path().join("out")));
    assert_says(failure(job, Config::new()).await, &["another sink"]);

    let precious = root.path().join("incoming/precious");
    std::fs::create_dir(root.path().join("incoming"))
        .and_then(|()| std::fs::write(&precious, ""))
        .unwrap();
    let job = chain_job(&Tap::default(), &Vault::new());
    assert_says(
        failure(job, Config::new().store(root.path())).await,
        &["not a store", "`incoming`"],
    );
    assert!(precious.exists());
}

#[tokio::test]
async fn a_file_that_is_replaced_under_a_job_is_noticed_at_the_next_failover() {
    let (file, vault, job) =
        (tempfile::NamedTempFile::new().unwrap(), Vault::<u64>::new(), Job::new("test"));
    write_numbers(file.path(), 0..50_000);
    vault.stalled.set(true);
    job.source("numbers", JsonLinesSource::new(file.path())).sink("vault", vault.sink());
    let running = job.start(Config::new().channel_bytes(4096)).await.unwrap();
    plateau(|| running.report().records_in).await;
    running.faults().kill_primary("numbers").await.unwrap();
    running.protected().await.unwrap();
    write_numbers(file.path(), 1..10);
    running.faults().kill_primary("numbers").await.unwrap();
    assert_says(within(running.wait()).await.unwrap_err(), &["does not begin with them"]);
}

#[tokio::test]
async fn a_header_that_comes_again_is_passed_over_or_named() {
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    struct Person {
        name: String,
        town: Option<String>,
    }
    let names = async |text: &str| {
        let (people, _) = read(text, CsvSource::<Person>::new, Poison::Fail).await?;
        Ok::<_, standfast::Error>(Vec::from_iter(people.into_iter().map(|it| it.name)))
    };
    for again in ["name,town", "\u{feff}name,town", "\u{feff}\"Name\",\"Town\""] {
        let text = format!("name,town\nada,x\n{again}\nname,y\n");
        assert_eq!(names(&text).await.unwrap(), ["ada", "name"]);
    }
    let turned = names("name,town\nada,x\ntown,name\ny,bob\n").await.unwrap_err();
    assert_says(turned, &["sales.txt:3", "another order"]);
    assert_says(
        names("name\nada\nname\nbob\n").await.unwrap_err(),
        &["sales.txt:3", "header again"],
    );
    assert_eq!(names("name\nada\nName\n").await.unwrap(), ["ada", "Name"]);

    let pairs = read("0,1\n0,1\n1,0\n0,-1\n", CsvSource::<(i8, i8)>::new, Poison::Fail).await;
    assert_eq!(pairs.unwrap().0, [(0, 1), (1, 0), (0, -1)]);
    assert_eq!(names("name,town\n-name,town.\n").await.unwrap(), ["-name"]);

    let joined = read("\u{feff}1\n\u{feff}2\n", JsonLinesSource::<u8>::new, Poison::Fail).await;
    assert_eq!(joined.unwrap().0, [1, 2]);
}

#[tokio::test]
async fn a_whole_number_may_have_a_fraction_of_zero_and_an_array_is_called_one() {
    type Row = (String, u64, Option<i8>, bool);
    let csv =
        read("a,b,c,d\n1.0,9007199254740993.0,-3.00,True\n", CsvSource::<Row>::new, Poison::Fail);
    let json = read(
        r#"["1.0", 9007199254740993.0, -3.00, true]"#,
        JsonLinesSource::<Row>::new,
        Poison::Fail,
    );
    for rows in [csv.await, json.await] {
        assert_eq!(rows.unwrap().0, [("1.0".to_owned(), 9_007_199_254_740_993, Some(-3), true)]);
    }
    let escaped =
        read(r#"["\"2.0\\", 1.0, null, false]"#, JsonLinesSource::<Row>::new, Poison::Fail);
    assert_eq!(escaped.await.unwrap().0[0].0, "\"2.0\\");
    let csv = read("item_name,count\ntea,2.50\n", CsvSource::<Sale>::new, Poison::Fail);
    assert_says(csv.await.unwrap_err(), &["`count` is \"2.50\""]);
    assert!(read("2.50", JsonLinesSource::<u8>::new, Poison::Fail).await.is_err());

    for text in
        ["[\n{\"item_name\":\"tea\",\"count\":2}\n]\n", "[{\"item_name\":\"tea\",\"count\":2}]"]
    {
        let refused = read(text, JsonLinesSource::<Sale>::new, Poison::Fail).await.unwrap_err();
        assert_says(refused, &["sales.txt:1", "a JSON array"]);
    }
}
