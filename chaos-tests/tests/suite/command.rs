//! The command line, and the built-in workloads.

use serde_json::Value;

use crate::common::chaos;

fn passes(arguments: &[&str]) -> Value {
    let (success, text, counts) = chaos(arguments);
    assert!(success && counts["failed"] == 0, "{text}");
    counts
}

#[test]
fn seeds_pass_and_give_the_same_trace_in_two_processes() {
    let counts = passes(&["--seeds", "20"]);
    assert_eq!(counts, passes(&["--seeds", "20"]));
    assert!(counts["seeds"] == 20 && counts["failovers"] != 0);
    assert_ne!(passes(&["--seed", "1"])["trace_hash"], passes(&["--seed", "2"])["trace_hash"]);
    let unprotected = passes(&["--seeds", "8", "--mode", "none"]);
    assert!(unprotected["failovers"] == 0 && unprotected["rollbacks"] != 0);
}

#[test]
fn the_same_workloads_pass_on_real_threads() {
    assert_ne!(passes(&["--threads", "--seeds", "15"])["failovers"], 0);
}

#[test]
fn the_same_workloads_pass_with_processes_killed() {
    assert_ne!(passes(&["--processes", "--seeds", "6"])["faults"], 0);
}

fn scenario_file(name: &str) -> String {
    format!("{}/scenarios/{name}.toml", env!("CARGO_MANIFEST_DIR"))
}

/// Runs a scenario file in every mode, on several workloads. Every fault in it must strike.
fn in_every_mode(name: &str) {
    let file = scenario_file(name);
    passes(&["--scenario", &file]);
    let (scenario, folder) = (std::fs::read_to_string(file).unwrap(), tempfile::tempdir().unwrap());
    for mode in standfast::Mode::ALL {
        let mut scenario: toml::Table = scenario.parse().unwrap();
        let replication = scenario["settings"].as_table_mut().unwrap().entry("replication");
        let replication = replication.or_insert(toml::Table::new().into()).as_table_mut().unwrap();
        replication.insert("mode".into(), mode.to_string().into());
        let path = folder.path().join(format!("{mode}.toml"));
        std::fs::write(&path, scenario.to_string()).unwrap();
        let counts = passes(&["--scenario", path.to_str().unwrap()]);
        assert!(counts["failovers"] != 0 || counts["rollbacks"] != 0, "{mode}");
    }
}

#[test]
fn a_task_fails_there_and_back_in_the_middle_of_an_entry() {
    in_every_mode("there-and-back");
}

#[test]
fn store_downstream_and_sink_reject_a_replaced_primary() {
    in_every_mode("old-primary-returns");
}

#[test]
fn late_acknowledgements_complete_nothing_and_trim_nothing() {
    in_every_mode("late-acknowledgements");
}

#[test]
fn every_retained_checkpoint_is_whole_however_the_store_reorders() {
    in_every_mode("slow-store");
}

#[test]
fn a_checkpoint_right_after_an_aborted_one_restores_exactly() {
    in_every_mode("checkpoint-after-abort");
}

/// CI runs it in every mode, with an optimised build.
#[test]
fn fifty_nodes_come_and_go() {
    assert_ne!(passes(&["--scenario", &scenario_file("fifty-nodes")])["failovers"], 0);
}

#[test]
fn a_bad_scenario_is_named() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for (text, says) in [
        ("[[fault]]\ndo = 'kil'", "line 2"),
        ("[[fault]]\ndo = 'kill'\ntask = 'cont0'", "`count0`"),
    ] {
        std::fs::write(&file, text).unwrap();
        let (success, printed, _) = chaos(&["--scenario", file.path().to_str().unwrap()]);
        assert!(!success && printed.contains(says), "{printed}");
    }
}

#[test]
fn a_job_that_all_nodes_leave_goes_on_with_one_that_joins_meanwhile() {
    for name in ["all-leave-as-one-joins", "newcomer-not-yet-heard"] {
        assert_ne!(passes(&["--scenario", &scenario_file(name)])["failovers"], 0);
    }
}

#[test]
fn a_job_misses_no_journal_that_it_gave_up_or_that_a_leaving_node_has() {
    for (name, faults) in [("hung-loader-wakes", 3), ("leaver-has-the-journal", 7)] {
        assert_eq!(passes(&["--scenario", &scenario_file(name)])["faults"], faults);
    }
}

#[test]
fn a_job_goes_on_after_a_frozen_supervisor_wakes_and_while_all_its_old_nodes_leave() {
    for name in ["frozen-supervisor-wakes", "no-node-to-load-on"] {
        assert_ne!(passes(&["--scenario", &scenario_file(name)])["failovers"], 0);
    }
}

#[test]
fn a_refusal_gets_its_checkpoint_though_a_sink_is_full() {
    for (name, faults) in [("refusal-holds-up-a-start", 2), ("refusal-is-inherited", 3)] {
        assert_eq!(passes(&["--scenario", &scenario_file(name)])["faults"], faults);
    }
}

#[test]
fn new_settings_outlast_a_node_that_was_out_of_touch_when_they_were_given() {
    assert_eq!(passes(&["--scenario", &scenario_file("settings-while-out-of-touch")])["faults"], 4);
}

#[test]
fn a_job_finishes_though_no_host_that_stays_suits_one_of_its_tasks() {
    for name in ["last-standby-is-leaving", "only-host-has-no-disk"] {
        assert_ne!(passes(&["--scenario", &scenario_file(name)])["failovers"], 0);
    }
}

#[test]
fn a_thread_that_replaces_a_hung_one_has_the_version_of_its_process() {
    assert_eq!(passes(&["--scenario", &scenario_file("all-threads-hang-in-a-stop")])["faults"], 4);
}

#[test]
fn a_node_leaves_though_a_successor_waits_for_a_sender_that_lacks_a_standby() {
    for name in ["leaver-has-only-joiners", "leaver-replays"] {
        assert_ne!(passes(&["--scenario", &scenario_file(name)])["failovers"], 0);
    }
}
