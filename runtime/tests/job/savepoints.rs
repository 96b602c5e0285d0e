//! Savepoints that are built, read and mended outside a job.

use std::collections::BTreeMap;

use standfast::{Config, Mode, Savepoint, SavepointBuilder};

use crate::support::*;

async fn state(config: &Config, name: &str) -> BTreeMap<u64, u64> {
    let rows = Savepoint::open(config, name).await.unwrap().state("chain").await.unwrap();
    rows.collect::<Result<_, _>>().unwrap()
}

fn folded(mut hashes: BTreeMap<u64, u64>, numbers: std::ops::Range<u64>) -> BTreeMap<u64, u64> {
    for number in numbers {
        let hash = hashes.entry(number % KEYS).or_default();
        *hash = fold(*hash, number);
    }
    hashes
}

#[tokio::test]
async fn a_job_starts_from_imported_rows_and_goes_on_from_mended_ones() {
    let (folder, tap, vault) = (tempfile::tempdir().unwrap(), Tap::default(), Vault::new());
    let (config, job) =
        (config(Mode::Passive).store(folder.path()).parallelism(2), || chain_job(&tap, &vault));
    let imported: BTreeMap<u64, u64> = (5..3000).map(|key| (key, key * key)).collect();
    let mut builder = SavepointBuilder::new(job(), &config).await.unwrap();
    builder.put("chain", [(5u64, 1u64)].into_iter().chain(imported.clone())).await.unwrap();
    builder.save("import").await.unwrap();
    assert_eq!(state(&config, "import").await, imported);

    let run = async |from: &str, until: u64, to: &str, parallelism| {
        let running = job()
            .start(config.clone().parallelism(parallelism).restore_savepoint(from))
            .await
            .unwrap();
        tap.open_to(until);
        kill_each_task(&running).await;
        vault.holds(until as usize).await;
        running.savepoint(to).await.unwrap();
        assert_says(SavepointBuilder::new(job(), &config).await.unwrap_err(), &["in use"]);
        let found = state(&config, to).await;
        assert!(within(running.stop()).await.unwrap().failovers > 0);
        found
    };
    let mut expected = folded(imported.clone(), 0..100);
    assert_eq!(run("import", 100, "first", 3).await, expected);

    let mut builder = SavepointBuilder::from_savepoint(job(), &config, "first").await.unwrap();
    builder.put("chain", [(1u64, 77u64)]).await.unwrap();
    builder.remove::<u64, u64>("chain", [2, 2999]).await.unwrap();
    builder.save("mended").await.unwrap();
    expected.insert(1, 77);
    expected.retain(|key, _| ![2, 2999].contains(key));
    assert_eq!(run("mended", 200, "second", 1).await, folded(expected, 100..200));
    assert_eq!(state(&config, "import").await, imported);
}

#[tokio::test]
async fn what_does_not_fit_a_savepoint_is_refused_by_name() {
    let (folder, tap, vault) = (tempfile::tempdir().unwrap(), Tap::default(), Vault::new());
    let (config, job) = (Config::new().store(folder.path()), || chain_job(&tap, &vault));
    assert_says(
        SavepointBuilder::new(job(), &Config::new()).await.unwrap_err(),
        &["`checkpoint.store`"],
    );
    let mut builder = SavepointBuilder::new(job(), &config).await.unwrap();
    assert_says(builder.put("chian", [(1u64, 1u64)]).await.unwrap_err(), &["`chian`", "`chain`"]);
    assert_says(builder.put("chain", [(1u32, 1u64)]).await.unwrap_err(), &["`chain`", "`u32`"]);
    assert_says(builder.put("vault", [(1u64, 1u64)]).await.unwrap_err(), &["no keyed state"]);
    builder.put("chain", [(1u64, 1u64)]).await.unwrap();
    builder.save("one").await.unwrap();
    let again = SavepointBuilder::new(job(), &config).await.unwrap();
    assert_says(again.save("one").await.unwrap_err(), &["already"]);
    assert_says(Savepoint::open(&config, "once").await.unwrap_err(), &["`once`", "`one`"]);
    let savepoint = Savepoint::open(&config, "one").await.unwrap();
    assert!(savepoint.state::<u64, String>("chain").await.unwrap().next().unwrap().is_err());
}
