//! Users' own jobs under the simulator.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use standfast::{AsyncOptions, Data, Failure, Job, Mode, State};
use standfast_chaos::Chaos;

fn counting<S: Data + Default>(step: fn(&mut S) -> u32) -> Chaos {
    let job = move || {
        let job = Job::new("test");
        let (_, numbers) = job.input::<u32>("numbers");
        let counts = numbers
            .key_by(|n| n % 3)
            .stateful_map("count", move |n, mut state: State<S>| (n, step(&mut state)));
        counts.for_each("counts", drop);
        job
    };
    Chaos::new(job).source("numbers", 0..60u32).sink::<(u32, u32)>("counts").seeds(0..10)
}

fn count(count: &mut u32) -> u32 {
    *count += 1;
    *count
}

#[test]
fn a_sound_job_passes_in_the_simulator_and_on_threads() {
    let summary = counting(count).run().unwrap();
    assert!(summary.seeds == 10 && summary.failovers > 0);
    assert_eq!(counting(count).run().unwrap(), summary);
    assert!(counting(count).seeds(0..4).run_on_threads().unwrap().faults > 0);
}

#[test]
fn a_failing_check_is_shrunk_and_its_scenario_replays() {
    let suite = counting(count).check(|outputs| match outputs.of::<(u32, u32)>("counts").len() {
        60 => Err("sixty is too many".into()),
        _ => Ok(()),
    });
    let violation = suite.run().unwrap_err();
    let text = violation.to_string();
    assert!(
        text.contains("sixty is too many") && text.contains(".seeds(") && !text.contains("FAULT"),
        "{text}"
    );
    let scenario = violation.scenario().unwrap().to_string().parse().unwrap();
    assert_eq!(suite.run_scenario(&scenario).unwrap_err().message(), violation.message());
}

#[test]
fn state_that_does_not_survive_encoding_is_named() {
    #[derive(Clone, Default, Serialize, Deserialize)]
    struct Skipped {
        #[serde(skip)]
        count: u32,
    }
    let nested = |state: &mut Option<Option<u8>>| u32::from(state.replace(None).is_some());
    for suite in [counting(|state: &mut Skipped| count(&mut state.count)), counting(nested)] {
        let message = suite.run().unwrap_err().message().to_owned();
        assert!(message.contains("`count` has state that does not survive encoding"), "{message}");
    }
}

#[test]
fn a_non_deterministic_operator_is_named_unless_its_modes_allow_it() {
    let random = || counting(|_: &mut ()| fastrand::u32(..)).check(|_| Ok(()));
    assert!(random().run().unwrap_err().message().contains("`count` is not deterministic"));
    random().modes([Mode::Passive, Mode::Changelog, Mode::None]).run().unwrap();
}

#[test]
fn a_connector_that_is_not_swapped_or_has_another_type_is_named() {
    let job = || {
        let job = Job::new("test");
        job.input::<u32>("numbers").1.for_each("out", drop);
        job
    };
    let says =
        |suite: Chaos, part: &str| assert!(suite.run().unwrap_err().message().contains(part));
    says(Chaos::new(job).source("numbers", [1u32]), "swap `out`");
    says(Chaos::new(job).source("number", [1u32]), "did you mean `numbers`");
    says(Chaos::new(job).source("numbers", [1u8]), "`u32`, not `u8`");
}

/// On the paused clock, replies come just before, at and just after the timeout and the retries.
#[test]
fn a_reply_a_retry_and_a_timeout_that_coincide_give_one_outcome() {
    let job = || {
        let job = Job::new("test");
        let ms = Duration::from_millis;
        let options = AsyncOptions::new().capacity(4).timeout(ms(3)).retries(2, ms(1));
        let call = move |n: u64, call: standfast::AsyncCall| async move {
            tokio::time::sleep(ms(n % 5)).await;
            let succeeds = u64::from(call.attempt()) > n / 5 % 4;
            if succeeds { Ok((n, "reply".to_owned())) } else { Err(Failure::transient("error")) }
        };
        let options = options.fallback(|n, failure| (n, failure.to_string()));
        job.input::<u64>("numbers").1.map_async("call", options, call).for_each("out", drop);
        job
    };
    let suite =
        Chaos::new(job).source("numbers", 0..40u64).sink::<(u64, String)>("out").seeds(0..30);
    let one_outcome_each = suite.check(|outputs| {
        let outcomes = outputs.of::<(u64, String)>("out");
        assert!(outcomes.iter().map(|outcome| outcome.0).eq(0..40));
        assert!(
            ["reply", "no result"]
                .iter()
                .all(|kind| outcomes.iter().any(|it| it.1.starts_with(kind)))
        );
        Ok(())
    });
    one_outcome_each.run().unwrap();
}

#[test]
fn an_upgrade_is_safe_with_its_migration_and_is_caught_without_or_with_a_wrong_one() {
    let upgraded = |migration: Option<fn(u32) -> String>| {
        let job = move || {
            let job = Job::new("test").version(2);
            migration.into_iter().for_each(|migration| job.migrate("count", 0, migration));
            let tally = |n, mut marks: State<String>| {
                marks.push('|');
                (n, marks.len() as u32)
            };
            let counts =
                job.input::<u32>("numbers").1.key_by(|n| n % 3).stateful_map("count", tally);
            // The old edge stays, as a stop may store records on it.
            counts.clone().key_by(|&(n, _)| n).deduplicate("added").discard();
            counts.for_each("counts", drop);
            job
        };
        counting(count).upgrade_to(job).run()
    };
    assert!(upgraded(Some(|count| "|".repeat(count as usize))).unwrap().changes > 0);
    assert!(upgraded(None).unwrap_err().message().contains("declare a migration"));
    assert!(
        upgraded(Some(|_| String::new()))
            .unwrap_err()
            .message()
            .contains("the sink `counts` committed")
    );
}
