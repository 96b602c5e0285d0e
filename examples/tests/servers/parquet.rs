//! Parquet between us and DuckDB.

use serde::{Deserialize, Serialize};
use standfast::{Config, FileSink, FileSource, Job, Timestamp};

use crate::support::*;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Visit {
    user_name: Option<String>,
    seen_at: Timestamp,
    day: Timestamp,
    stops: Vec<Timestamp>,
    count: i64,
}

/// The rows of the last statement, as Python prints them.
fn duckdb(scratch: &Scratch, sql: &str) -> String {
    let program = "import duckdb, sys; print(duckdb.connect(config={'autoinstall_known_extensions': False}).execute(sys.argv[1]).fetchall())";
    succeeded(scratch.command("python3", "-c").args([program, sql]).output().unwrap())
        .trim()
        .to_owned()
}

#[tokio::test]
async fn times_keep_their_meaning_in_both_directions() {
    let scratch = Scratch::new();
    std::fs::create_dir(scratch.path("in")).unwrap();
    for (codec, kind) in [
        ("snappy", "timestamptz"),
        ("zstd", "timestamp_ns"),
        ("gzip", "timestamp"),
        ("lz4", "timestamp_ms"),
    ] {
        let row = format!(
            r#"select 'a/é' as "User Name", '2013-01-01 10:00:00.5'::{kind} as SeenAt, date '2013-01-02' as day,
                [timestamp '2013-01-03'] as stops, 7::int as count, uuid() as unused"#
        );
        duckdb(
            &scratch,
            &format!(
                "set timezone = 'UTC'; copy ({row}) to 'in/{codec}.parquet' (compression {codec})"
            ),
        );
    }
    let job = Job::new("test");
    let visits = job.source("in", FileSource::<Visit>::parquet(scratch.path("in")));
    let user = |visit: &Visit| visit.user_name.clone().unwrap_or_default();
    visits.clone().sink("out", FileSink::parquet(scratch.path("out")).partition_by("user", user));
    let read = visits.output("read");
    let running = job.start(Config::new()).await.unwrap();

    let [seen_at, day, stop] = ["01T10:00:00.5", "02T00:00:00", "03T00:00:00"]
        .map(|it| format!("2013-01-{it}Z").parse().unwrap());
    let visit = Visit { user_name: Some("a/é".into()), seen_at, day, stops: vec![stop], count: 7 };
    assert_eq!(within(read.into_vec()).await.unwrap(), vec![visit; 4]);
    within(running.wait()).await.unwrap();
    let written = "set timezone = 'UTC'; select \"user\", seen_at::text, sum(count)::int from 'out/*/*.parquet' group by all";
    assert_eq!(duckdb(&scratch, written), "[('a/é', '2013-01-01 10:00:00.5+00', 28)]");
}

async fn read<T: standfast::Data>(source: FileSource<T>) -> Vec<T> {
    let job = Job::new("test");
    let records = job.source("in", source).output("records");
    let _running = job.start(Config::new()).await.unwrap();
    within(records.into_vec()).await.unwrap()
}

#[tokio::test]
async fn partitioned_folders_and_decimals_keep_their_meaning_in_both_directions() {
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    struct Sale {
        shop: Option<String>,
        day: Timestamp,
        price: rust_decimal::Decimal,
        count: u8,
    }
    let scratch = Scratch::new();
    let rows = "select * from (values ('a/é b', date '9999-12-31', 12.50::decimal(9, 2), 7::hugeint), (null, date '1970-01-02', -0.05, 0)) t(shop, day, price, count)";
    let sale = |shop: Option<&str>, days: i64, price: &str, count| Sale {
        shop: shop.map(Into::into),
        day: Timestamp::from_millis(days * 86_400_000),
        price: price.parse().unwrap(),
        count,
    };
    let expected = [sale(None, 1, "-0.05", 0), sale(Some("a/é b"), 2_932_896, "12.50", 7)];
    for format in ["parquet", "csv"] {
        duckdb(
            &scratch,
            &format!("copy ({rows}) to '{format}' (format {format}, partition_by (shop, day))"),
        );
        let source = if format == "csv" { FileSource::csv } else { FileSource::<Sale>::parquet };
        let mut sales = read(source(scratch.path(format))).await;
        sales.sort_by_key(|it| it.count);
        assert_eq!(sales, expected, "{format}");
    }
    deliver(&expected, FileSink::parquet(scratch.path("out")), Config::new()).await.unwrap();
    assert_eq!(duckdb(&scratch, "select sum(price) = 12.45 from 'out/*.parquet'"), "[(True,)]");
}
