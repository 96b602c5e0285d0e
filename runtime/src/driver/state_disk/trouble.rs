//! What has gone wrong with the disk for state lately, and waiting for that to pass.

use std::io::{self, ErrorKind};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::base::disk_wait::{Awaited, DiskWait};
use crate::base::error::{explain_io, is_out_of_files};

const PAUSE: Duration = Duration::from_millis(50);

/// Whoever waits tries again far more often, so an error that is older has passed.
const RECENT: Duration = Duration::from_secs(1);

/// A node whose disk fails is spared work for so long, and twice as long each time that it fails again.
const FIRST_REST: Duration = Duration::from_secs(5);
const LONGEST_REST: Duration = Duration::from_secs(600);

struct Latest {
    error: String,
    at: Instant,
    rest: Duration,
}

#[derive(Default)]
pub(super) struct Trouble(Mutex<Option<Latest>>);

/// Whether `error` says that there is no space or no file descriptor, which may change at any time.
pub(super) fn is_lack_of_room(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded)
        || is_out_of_files(error)
}

impl Trouble {
    pub(super) fn note(&self, error: &io::Error) {
        let mut latest = self.0.lock();
        let rest = match &*latest {
            Some(it) if it.at.elapsed() < it.rest => it.rest,
            Some(it) if it.at.elapsed() < 2 * LONGEST_REST => (2 * it.rest).min(LONGEST_REST),
            _ => FIRST_REST,
        };
        *latest = Some(Latest { error: explain_io(error), at: Instant::now(), rest });
    }

    /// The last error, unless it has passed. A node that `rests` counts it until the rest is over.
    pub(super) fn current(&self, rests: bool) -> Option<String> {
        let latest = self.0.lock();
        let lasts = |it: &&Latest| it.at.elapsed() < if rests { it.rest } else { RECENT };
        latest.as_ref().filter(lasts).map(|it| it.error.clone())
    }

    /// Repeats `call` for as long as it lacks room, if the calling thread can wait.
    pub(super) fn outwait<T>(&self, mut call: impl FnMut() -> io::Result<T>) -> io::Result<T> {
        loop {
            match call().inspect_err(|error| self.note(error)) {
                Err(error) if is_lack_of_room(&error) && DiskWait::may_wait_for_room() => {
                    DiskWait::during(Awaited::Room, || std::thread::sleep(PAUSE));
                }
                outcome => return outcome,
            }
        }
    }
}
