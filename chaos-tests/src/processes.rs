//! The built-in workloads in real processes, on a real disk, with SIGKILL.

use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use standfast::{Commit, Report, block_on, internal};

use crate::suite::Run;
use crate::{Chaos, Scenario, Summary, Violation};

/// The settings of the `life`th process: each has the next that the scenario names.
fn settings(scenario: &Scenario, life: usize) -> &toml::Table {
    let later = scenario.faults.iter().take(life).rev().find_map(|fault| fault.settings.as_ref());
    later.unwrap_or(&scenario.settings)
}

/// What the child does. It prints the job's report if it lives to see the end.
pub(crate) fn child(
    suite: &Chaos,
    scenario: &Scenario,
    folder: &Path,
    life: usize,
) -> Result<(), Violation> {
    let graph = suite.subject(scenario.seed, Some(folder))?.graph;
    // The other trigger is not meant to survive this in most modes.
    let config = suite.config(settings(scenario, life))?.commit(Commit::Checkpoint);
    let running = block_on(internal::start(graph, config.store(folder.join("store")), None))?;
    println!("{}", serde_json::to_string(&block_on(running.wait())?).map_err(Violation::new)?);
    Ok(())
}

/// Kills one child for each fault of the scenario, and lets the last one finish.
pub(crate) fn run(
    suite: &Chaos,
    scenario: &Scenario,
    child: impl Fn(&Path, usize) -> Command,
) -> Result<Run, Violation> {
    let folder = tempfile::tempdir().map_err(Violation::new)?;
    let (mut summary, mut timeline) = (Summary { seeds: 1, ..Summary::default() }, Vec::new());
    let mut last = None;
    for life in 0..=scenario.faults.len() {
        let mut command = child(folder.path(), life);
        let mut child = command
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .map_err(Violation::new)?;
        if let Some(fault) = scenario.faults.get(life) {
            std::thread::sleep(Duration::from_millis(5) + fault.after + fault.lasts);
            child.kill().map_err(Violation::new)?;
        }
        let ended = child.wait_with_output().map_err(Violation::new)?;
        timeline.push(format!("process {life} ended: {}", ended.status));
        summary.faults += u64::from(ended.status.code().is_none());
        let failed = ended.status.code().is_some_and(|code| code != 0);
        last = Some(ended);
        if failed {
            break;
        }
    }
    let (stdout, stderr) = last.map(|ended| (ended.stdout, ended.stderr)).unwrap_or_default();
    let outputs = match serde_json::from_slice::<Report>(&stdout) {
        Ok(report) => suite.subject(scenario.seed, Some(folder.path()))?.outputs(Some(report)),
        Err(_) => Err(format!("a process failed: {}", String::from_utf8_lossy(&stderr))),
    };
    Ok(Run { summary, outputs, timeline })
}
