//! `airlines` on all flights of 2013, against DuckDB.

use std::process::Command;

use crate::support::*;

const AIRLINES: &str = env!("CARGO_BIN_EXE_airlines");
const YEAR: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tools/flights-year");

fn with_year() -> Scratch {
    let scratch = Scratch::new();
    succeeded(scratch.command(YEAR, "in").output().unwrap());
    scratch
}

/// Runs it twice until it has published more and is killed, and then to its end. Each run has
/// another parallelism.
fn through_kills(
    scratch: &Scratch,
    (from, to): (&str, &str),
    format: &str,
    published: impl Fn() -> usize,
    prepare: impl Fn(&mut Command),
) {
    let files = format!(
        "--flights {from}/flights/*.csv* --airlines {from}/airlines.csv --planes {from}/planes.csv"
    );
    let command = |parallelism: u32, flags: &str| {
        let settings = format!(
            "parallelism = {parallelism}\ncheckpoint = {{ store = 'store', interval = '200ms' }}"
        );
        scratch.write("standfast.toml", settings);
        let line =
            format!("{files} --output {to} --format {format} --config standfast.toml {flags}");
        let mut command = scratch.command(AIRLINES, &line);
        prepare(&mut command);
        command
    };
    for parallelism in [2, 3] {
        let before = published();
        let mut running = Process::start(
            scratch,
            "airlines",
            &mut command(parallelism, "--rate 10000 --kill-every 300ms"),
        );
        until(|| {
            assert!(running.0.try_wait().unwrap().is_none(), "{}", scratch.read("airlines.log"));
            published() > before + 3 * parallelism as usize
        });
    }
    succeeded(command(1, "--report report.json").output().unwrap());
    assert!(scratch.report()["records_in"] == 336_776 + 3322 + 16 && scratch.report()["late"] == 0);
}

fn check(scratch: &Scratch, format: &str) {
    let checked = scratch.command(YEAR, &format!("in --check out --format {format}")).output();
    assert_eq!(succeeded(checked.unwrap()), "exact: 1095 rows\n");
}

#[test]
fn a_year_is_exact_in_each_format_through_sigkills_and_rescales() {
    let scratch = with_year();
    for format in ["jsonl", "csv", "parquet"] {
        through_kills(
            &scratch,
            ("in", "out"),
            format,
            || scratch.files("out", format).len(),
            |_| {},
        );
        check(&scratch, format);
        ["out", "store"].iter().for_each(|it| std::fs::remove_dir_all(scratch.path(it)).unwrap());
    }
}

#[test]
fn both_ends_work_on_s3() {
    let (scratch, address) = (with_year(), format!("127.0.0.1:{}", free_port()));
    std::fs::create_dir_all(scratch.path("minio/bucket")).unwrap();
    let mut minio =
        scratch.command("minio", &format!("server minio --address {address} --certs-dir certs"));
    let _minio = Process::start(&scratch, "minio", minio.envs(MINIO_SETTINGS));
    until(|| get(&address, "/minio/health/cluster").is_some_and(|it| it.0 == 200));
    let curl = |flags: &str, key: &str| {
        let line = format!(
            "-fsS --noproxy * --aws-sigv4 aws:amz:us-east-1:s3 -u dummy:dummy-key -H x-amz-content-sha256:UNSIGNED-PAYLOAD {flags} http://{address}/bucket/{key}"
        );
        succeeded(scratch.command("curl", &line).output().unwrap())
    };
    for file in [scratch.files("in", "csv"), scratch.files("in", "gz")].concat() {
        let key = file.strip_prefix(scratch.path("")).unwrap().to_str().unwrap();
        curl(&format!("-T {key}"), key);
    }
    // MinIO keeps each object as a folder of its name.
    let objects = |extension: &'static str| {
        let names = std::fs::read_dir(scratch.path("minio/bucket/out")).into_iter().flatten();
        names
            .map(|it| it.unwrap().file_name().into_string().unwrap())
            .filter(move |it| it.ends_with(extension))
    };
    let on_minio = |command: &mut Command| {
        _ = command.env("AWS_ENDPOINT", format!("http://{address}")).envs(DUMMY_KEYS)
    };
    through_kills(
        &scratch,
        ("s3://bucket/in", "s3://bucket/out"),
        "parquet",
        || objects(".parquet").count(),
        on_minio,
    );

    assert_eq!(objects(".pending").count(), 0);
    objects(".parquet").for_each(|name| {
        drop(curl(&format!("--create-dirs -o out/{name}"), &format!("out/{name}")))
    });
    check(&scratch, "parquet");
}
