//! Following a log through growth, rotation and truncation, and through failovers and restarts.

use std::fs::{self, File};
use std::io::Write;
use std::ops::Range;
use std::path::PathBuf;

use standfast::{FollowedFile, Job, Mode, Poison, Running};

use crate::support::*;

struct Log {
    folder: tempfile::TempDir,
    vault: Vault<Link>,
}

impl Log {
    fn new() -> Self {
        let log = Self { folder: tempfile::tempdir().unwrap(), vault: Vault::new() };
        log.append("app.log", "");
        log
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn append(&self, name: &str, text: impl AsRef<[u8]>) {
        let mut file = File::options().create(true).append(true).open(self.path(name)).unwrap();
        file.write_all(text.as_ref()).unwrap();
    }

    fn write(&self, numbers: Range<u64>) {
        self.append("app.log", numbers.map(|number| format!("{number}\n")).collect::<String>());
    }

    /// Moves the older files up, as logrotate does, and then renames or copies the live one.
    fn rotate(&self, copy: bool) {
        for number in (1..9).rev().filter(|it| self.path(&format!("app.log.{it}")).exists()) {
            let [from, to] = [number, number + 1].map(|it| self.path(&format!("app.log.{it}")));
            fs::rename(from, to).unwrap();
        }
        match copy {
            true => fs::copy(self.path("app.log"), self.path("app.log.1")).map(drop).unwrap(),
            false => fs::rename(self.path("app.log"), self.path("app.log.1")).unwrap(),
        }
        File::create(self.path("app.log")).unwrap();
    }

    fn job(&self, change: fn(FollowedFile<u64>) -> FollowedFile<u64>) -> Job {
        let job = Job::new("test");
        chain(job.source("log", change(FollowedFile::json(self.path("app.log")))))
            .sink("vault", self.vault.sink());
        job
    }

    fn config(&self) -> standfast::Config {
        config(Mode::Passive).store(self.path("store"))
    }

    async fn start(&self) -> Running {
        self.job(|source| source).start(self.config()).await.unwrap()
    }

    async fn has(&self, numbers: impl IntoIterator<Item = u64>) {
        let expected = expected_chain(numbers);
        self.vault.holds(expected.len()).await;
        assert_eq!(self.vault.visible(), expected);
    }
}

#[tokio::test]
async fn every_line_comes_once_through_rotations_failovers_and_restarts() {
    for copies in [[false; 3], [true; 3], [true, false, true], [false, true, false]] {
        let log = Log::new();
        let running = log.start().await;
        log.write(0..1);
        log.has(0..1).await;
        for (first, copy) in [1, 401, 801].into_iter().zip(copies) {
            log.write(first..first + 300);
            log.rotate(copy);
            log.write(first + 300..first + 400);
            kill_each_task(&running).await;
            log.has(0..first + 400).await;
        }
        assert_eq!(running.report().failovers, 9);
        drop(running);
        for (first, copy) in [1201, 1301, 1401].into_iter().zip(copies) {
            log.write(first..first + 100);
            log.rotate(copy);
        }
        log.rotate(copies[0]);
        log.write(1501..1600);
        let _running = log.start().await;
        log.has(0..1600).await;
    }
}

#[tokio::test]
async fn a_log_that_was_empty_at_the_stop_and_has_been_rotated_since_loses_nothing() {
    for copy in [false, true] {
        let log = Log::new();
        log.append("app.log.1", "99\n");
        fs::remove_file(log.path("app.log")).unwrap();
        log.append("app.log", "");
        let running = log.start().await;
        // The source's first look is what gives it state.
        until(|| running.snapshot().tasks[0].state_rows > 0).await;
        running.stop().await.unwrap();
        log.write(0..5);
        log.rotate(copy);
        log.write(5..9);
        let _running = log.start().await;
        log.has(0..9).await;
    }
}

#[tokio::test]
async fn a_truncation_that_takes_unread_lines_is_an_error() {
    let log = Log::new();
    log.append("app.log", "0\n12345");
    let running = log.start().await;
    log.has([0]).await;
    File::create(log.path("app.log")).unwrap();
    assert_says(within(running.wait()).await.unwrap_err(), &["5 bytes unread", "skip_gaps"]);
}

#[tokio::test]
async fn a_line_waits_for_its_end_and_a_renamed_file_for_its_writer() {
    let log = Log::new();
    let _running = log.start().await;
    log.append("app.log", "\u{feff}0\r\n\n1");
    log.has([0]).await;
    log.append("app.log", "2\n");
    log.has([0, 12]).await;
    fs::rename(log.path("app.log"), log.path("app-2030-01-31.log")).unwrap();
    log.append("app.log", "");
    log.append("app-errors.log", "99\n");
    log.append("app-2030-01-31.log", "3\n");
    log.has([0, 12, 3]).await;
    log.append("app-2030-01-31.log", "4");
    log.write(5..6);
    log.has([0, 12, 3, 4, 5]).await;

    // One that is deleted is still read to its end.
    let mut writer = File::options().append(true).open(log.path("app.log")).unwrap();
    fs::remove_file(log.path("app.log")).unwrap();
    writer.write_all(b"6\n").unwrap();
    log.write(7..8);
    log.has([0, 12, 3, 4, 5, 6, 7]).await;
}

#[tokio::test]
async fn truncation_starts_the_file_again_but_one_that_vanished_meanwhile_is_an_error() {
    let log = Log::new();
    let running = log.start().await;
    log.write(0..10);
    log.has(0..10).await;
    // It has grown past the old position before anybody looks.
    fs::write(log.path("app.log"), (10..40).map(|it| format!("{it}\n")).collect::<String>())
        .unwrap();
    log.has(0..40).await;
    running.stop().await.unwrap();

    fs::remove_file(log.path("app.log")).unwrap();
    log.write(50..90);
    assert_says(
        failure(log.job(|source| source), log.config()).await,
        &["app.log", "read 30 lines", "skip_gaps"],
    );
    let _running = log.job(FollowedFile::skip_gaps).start(log.config()).await.unwrap();
    log.has((0..40).chain(50..90)).await;
}

#[tokio::test]
async fn a_later_file_that_was_compressed_unread_is_an_error() {
    let log = Log::new();
    log.write(0..5);
    let running = log.start().await;
    log.has(0..5).await;
    running.stop().await.unwrap();
    fs::rename(log.path("app.log"), log.path("app.log.2")).unwrap();
    let later = std::time::SystemTime::now() + ms(5000);
    File::create(log.path("app.log.1.gz")).unwrap().set_modified(later).unwrap();
    log.write(10..15);
    assert_says(
        failure(log.job(|source| source), log.config()).await,
        &["compressed before it was read"],
    );
}

#[tokio::test]
async fn lines_that_are_not_text_or_are_too_long_are_dead_letters() {
    let (log, job) = (Log::new(), Job::new("test"));
    log.append("app.log", [&b"one\n\xff\n"[..], &vec![b'x'; 40 << 20], b"\nfour\n"].concat());
    let mut lines = job.source("log", FollowedFile::lines(log.path("app.log"))).output("lines");
    let mut letters = job.dead_letters().output("letters");
    let _running = job.start(standfast::Config::new().poison(Poison::DeadLetter)).await.unwrap();
    for (line, number, cause) in [("one", 2, "utf-8"), ("four", 3, "longer than the limit")] {
        assert_eq!(within(lines.next()).await, Some(Ok(line.to_owned())));
        let letter = within(letters.next()).await.unwrap().unwrap();
        assert!(
            letter.position.ends_with(&format!("app.log:{number}")) && letter.cause.contains(cause),
            "{letter:?}"
        );
    }
}

#[tokio::test]
async fn a_numbered_neighbour_is_not_read_as_a_rotated_file() {
    let log = Log::new();
    log.write(0..5);
    let running = log.start().await;
    log.has(0..5).await;
    running.stop().await.unwrap();
    log.rotate(false);
    for name in ["app-2.log", "app_3.log"] {
        log.append(name, "99\n");
        let later = std::time::SystemTime::now() + ms(5000);
        File::open(log.path(name)).unwrap().set_modified(later).unwrap();
    }
    log.write(5..9);
    let _running = log.start().await;
    log.has(0..9).await;
}

#[tokio::test]
async fn the_hole_that_a_writer_leaves_after_a_truncation_is_not_text() {
    let log = Log::new();
    let mut writer = File::options().write(true).open(log.path("app.log")).unwrap();
    let mut running = log.start().await;
    for round in 0..3 {
        (3 * round..3 * round + 3).for_each(|number| writeln!(writer, "{number}").unwrap());
        log.has(0..3 * round + 3).await;
        if round == 1 {
            running.stop().await.unwrap();
            running = log.start().await;
        }
        log.rotate(true);
    }
}

#[cfg(unix)]
mod links {
    use super::*;

    impl Log {
        /// Makes `app.log` a link to a new file, in a folder of its own.
        fn point(&self, run: u32) -> &Self {
            fs::create_dir(self.path(&format!("run{run}"))).unwrap();
            self.append(&format!("run{run}/out.log"), "");
            std::os::unix::fs::symlink(format!("run{run}/out.log"), self.path("link")).unwrap();
            fs::rename(self.path("link"), self.path("app.log")).unwrap();
            self
        }
    }

    #[tokio::test]
    async fn a_link_is_followed_when_it_is_turned_and_when_its_file_is_rotated() {
        let log = Log::new();
        log.point(1);
        log.start().await.stop().await.unwrap();
        log.write(0..3);
        let running = log.start().await;
        log.has(0..3).await;
        log.write(3..6);
        log.point(2).write(6..9);
        log.has(0..9).await;
        running.stop().await.unwrap();

        log.write(9..12);
        fs::rename(log.path("run2/out.log"), log.path("run2/out.log.1")).unwrap();
        log.write(12..15);
        let _running = log.start().await;
        log.has(0..15).await;
    }

    #[tokio::test]
    async fn a_file_that_came_between_two_looks_is_a_gap() {
        let log = Log::new();
        log.point(1).write(0..3);
        let running = log.start().await;
        log.has(0..3).await;
        fs::create_dir(log.path("run2")).unwrap();
        log.append("run2/out.log", "3\n");
        log.point(3).write(4..5);
        assert_says(within(running.wait()).await.unwrap_err(), &["run2/out.log", "skip_gaps"]);
    }

    #[tokio::test]
    async fn a_turn_while_the_job_is_down_is_a_gap_even_before_the_first_line() {
        let log = Log::new();
        log.point(1);
        let running = log.start().await;
        until(|| running.snapshot().tasks[0].state_rows > 0 && running.report().checkpoints > 10)
            .await;
        running.stop().await.unwrap();
        log.write(0..3);
        log.point(2);
        let refused = failure(log.job(|source| source), log.config()).await;
        assert_says(refused, &["another file", "skip_gaps"]);
    }
}
