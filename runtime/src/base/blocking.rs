//! Whether the current thread is one of a job's workers, inside code that cannot yield. If such code
//! waited for that job, the job would wait for it in turn.

use std::cell::Cell;

thread_local! {
    /// The job that this thread works for, or 0.
    static JOB: Cell<u64> = const { Cell::new(0) };
    static IS_BLOCKING: Cell<bool> = const { Cell::new(false) };
}

/// From now on the calling thread works for `job`.
pub(crate) fn work_for(job: u64) {
    JOB.set(job);
}

/// Runs code that holds its thread until it returns.
pub(crate) fn during<R>(run: impl FnOnce() -> R) -> R {
    struct Restore(bool);

    impl Drop for Restore {
        fn drop(&mut self) {
            IS_BLOCKING.set(self.0);
        }
    }

    let _restore = Restore(IS_BLOCKING.replace(true));
    run()
}

pub(crate) fn holds_up(job: u64) -> bool {
    IS_BLOCKING.get() && JOB.get() == job
}
