//! This test counts the process's threads, so it has a process to itself.
#![cfg(target_os = "linux")]

use standfast::{Config, Job, block_on};

fn threads() -> usize {
    std::fs::read_dir("/proc/self/task").unwrap().count()
}

#[test]
fn a_stopped_or_dropped_job_leaves_no_thread_behind() {
    let before = threads();
    for stops in [true, false] {
        let job = Job::new("brief");
        let (input, numbers) = job.input::<u64>("in");
        let folder = tempfile::tempdir().unwrap();
        numbers.sink("out", standfast::JsonLinesSink::new(folder.path().join("out")));
        job.on_event(|_| {});
        let running =
            block_on(job.start(Config::new().store(folder.path().join("store")))).unwrap();
        block_on(input.send(1)).unwrap();
        block_on(running.checkpoint()).unwrap();
        assert!(threads() >= before + 4);
        if stops {
            block_on(running.stop()).unwrap();
        } else {
            drop(running);
        }
        // The kernel lists a thread for a moment after it has been joined.
        let gone = (0..1000).any(|_| {
            std::thread::sleep(std::time::Duration::from_millis(1));
            threads() == before
        });
        assert!(gone, "{} threads are left", threads() - before);
    }
}
