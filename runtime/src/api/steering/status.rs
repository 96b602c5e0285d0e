//! A job's status, as lines for a terminal.

use crate::api::running::Handle;
use crate::driver::monitor::Snapshot;

pub(super) fn lines(handle: &Handle) -> Vec<String> {
    let Snapshot {
        job, version, node, supervisor, health, checkpoint, checkpoint_age, tasks, ..
    } = handle.snapshot();
    let verdict = if health.problems.is_empty() { "healthy" } else { "stalled" };
    let mut lines = vec![format!("{job}, version {version}: {verdict}")];
    lines.extend(node.map(|node| {
        format!("node {node}, supervised by {}", supervisor.as_deref().unwrap_or("nobody"))
    }));
    lines.push(
        handle
            .board()
            .readiness()
            .map_or_else(|why| format!("not ready: {why}"), |()| "ready".to_owned()),
    );
    lines.extend(checkpoint.map(|it| format!("checkpoint {}, {checkpoint_age:.1?} ago", it.id)));
    lines.extend(health.problems.iter().map(|it| format!("problem: {it}")));
    lines.extend(health.notes.iter().map(|it| format!("note: {it}")));

    let head = ["task", "primary", "standbys", "records/s", "rows"].map(str::to_owned);
    let row = |it: crate::TaskSnapshot| {
        let rate = format!("{:.0}", it.records_per_second);
        [it.name.to_string(), it.primary, it.standbys.join(", "), rate, it.state_rows.to_string()]
    };
    let rows = Vec::from_iter([head].into_iter().chain(tasks.into_iter().map(row)));
    let [a, b, c] = [0, 1, 2]
        .map(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    lines.push(String::new());
    lines.extend(rows.iter().map(|[task, primary, standbys, rate, rows]| {
        format!("{task:a$}  {primary:b$}  {standbys:c$}  {rate:>9}  {rows:>10}")
    }));
    lines
}
