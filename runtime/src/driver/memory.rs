//! The memory that Linux lets this process have, and how near it is to that.

use std::path::Path;

use bytesize::ByteSize;

/// The bytes after `label`, in a file of `/proc` that counts in `unit`.
fn figure(text: &str, label: &str, unit: u64) -> Option<u64> {
    let line = text.lines().find_map(|line| line.strip_prefix(label))?;
    line.split_whitespace().next()?.parse::<u64>().ok()?.checked_mul(unit)
}

/// The least limit of its control group and those above, in either version. In a container the
/// group's own folder is often the root.
fn group_limit(read: &impl Fn(&Path) -> String) -> Option<u64> {
    let limits = |line: &str| {
        let (root, file, group) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => ("/sys/fs/cgroup", "memory.max", group),
            [_, "memory", group] => ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", group),
            _ => return None,
        };
        let folders = Path::new(group.trim_start_matches('/')).ancestors();
        folders
            .filter_map(|it| read(&Path::new(root).join(it).join(file)).trim().parse::<u64>().ok())
            .min()
    };
    read(Path::new("/proc/self/cgroup")).lines().filter_map(limits).min()
}

/// Each limit that is known: what is used of it, the limit, and whose it is.
fn limits(read: impl Fn(&Path) -> String) -> impl Iterator<Item = (u64, u64, &'static str)> {
    let [status, limits, machine] =
        ["self/status", "self/limits", "meminfo"].map(|it| read(&Path::new("/proc").join(it)));
    let used = |label| figure(&status, label, 1024);
    let bounds = [
        (used("RssAnon:"), group_limit(&read), "its control group allows"),
        (used("RssAnon:"), figure(&machine, "MemTotal:", 1024), "the machine has"),
        (used("VmData:"), figure(&limits, "Max data size", 1), "`ulimit -d` allows"),
        (used("VmSize:"), figure(&limits, "Max address space", 1), "`ulimit -v` allows"),
    ];
    bounds.into_iter().filter_map(|(used, limit, whose)| Some((used?, limit?, whose)))
}

fn read_file(path: &Path) -> String {
    std::fs::read_to_string(path).unwrap_or_default()
}

/// The rest is for the application, for queues, and for a table that takes twice its size while it grows.
fn third_of_least(read: impl Fn(&Path) -> String) -> Option<usize> {
    let least = limits(read).map(|(_, limit, _)| limit).min()?;
    Some(usize::try_from(least).unwrap_or(usize::MAX) / 3)
}

/// The budget for state, if a job sets none.
pub(super) fn default_budget() -> usize {
    /// Other systems do not say what there is.
    const GUESS: usize = 2 << 30;
    third_of_least(read_file).unwrap_or(GUESS)
}

fn judge(read: impl Fn(&Path) -> String) -> Option<String> {
    let (used, limit, whose) = limits(read).find(|(used, limit, _)| *used > limit / 5 * 3)?;
    Some(format!(
        "this process has {} of the {} of memory that {whose}; set `state.memory` and \
         `state.folder`, so that more of its state goes to disk",
        ByteSize(used),
        ByteSize(limit)
    ))
}

/// A note for the health, if it is near.
pub(super) fn warning() -> Option<String> {
    judge(read_file)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_least_limit_above_its_group_counts_in_either_version() {
        for (membership, file) in [
            ("0::/a/b", "a/memory.max"),
            ("7:pids:/\n4:memory:/docker/x", "memory/memory.limit_in_bytes"),
        ] {
            let files = |kib: u64| {
                move |path: &Path| match path.to_str().unwrap() {
                    "/proc/self/cgroup" => membership.to_owned(),
                    "/proc/self/status" => format!("RssAnon:\t {kib} kB"),
                    path if path.strip_prefix("/sys/fs/cgroup/") == Some(file) => {
                        "104857600\n".to_owned()
                    }
                    _ => "max\n".to_owned(),
                }
            };
            assert_eq!(third_of_least(files(1)), Some((100 << 20) / 3));
            assert_eq!(judge(files(60 << 10)), None);
            assert!(judge(files(70 << 10)).unwrap().contains("70.0 MiB of the 100.0 MiB"));
        }
    }
}
