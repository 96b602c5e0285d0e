//! A bounded job's progress, on the last line of a terminal.

use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use standfast::Handle;
use tokio::task::JoinHandle;

const WIDTH: usize = 30;

/// It is shown until it is dropped.
pub(crate) struct Bar(JoinHandle<()>);

impl Bar {
    pub(crate) fn show(job: Handle) -> Self {
        Self(tokio::spawn(async move {
            loop {
                tokio::time::sleep(Duration::from_millis(200)).await;
                let snapshot = job.snapshot();
                if let Some(share) = snapshot.progress {
                    let (done, records) =
                        ("#".repeat((share * WIDTH as f64) as usize), snapshot.report.records_in);
                    let line = format!("[{done:WIDTH$}] {:3.0}%  {records} records", share * 100.0);
                    let _ = write!(io::stderr(), "{}{line}", Self::eraser());
                }
            }
        }))
    }

    /// What clears the line on standard error, if that is a terminal.
    pub(crate) fn eraser() -> &'static str {
        if io::stderr().is_terminal() { "\r\x1b[K" } else { "" }
    }
}

impl Drop for Bar {
    fn drop(&mut self) {
        self.0.abort();
        let _ = write!(io::stderr(), "{}", Self::eraser());
    }
}
