//! A job in a real process, on a real disk, with SIGKILL. Its clients reach it through its standard input and output.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use standfast::internal::{self, NewRequest, Packet};
use standfast::{Commit, Error, Report};

use crate::client_io::{Order, WaitingCall};
use crate::real_time::{relay, run_with_clients};
use crate::suite::Run;
use crate::{Chaos, Scenario, Summary, Violation};

/// What tells the child's news from all else that it prints.
const MARK: &str = "standfast-chaos:";

/// A number, an operator, a request and its timeout.
type Question = (u64, Arc<str>, NewRequest, Option<Duration>);

#[derive(Serialize, Deserialize)]
enum News {
    Started,
    Answer(u64, Result<Packet, Error>),
    Finished(Report),
}

fn tell(news: &News) {
    // If the parent has gone, nobody needs to know.
    let _ = writeln!(std::io::stdout(), "{MARK}{}", serde_json::json!(news));
}

/// The settings of the `life`th process: each has the next that the scenario names.
fn settings(scenario: &Scenario, life: usize) -> &toml::Table {
    let later = scenario.faults.iter().take(life).rev().find_map(|fault| fault.settings.as_ref());
    later.unwrap_or(&scenario.settings)
}

/// What the child does.
pub(crate) fn child(
    suite: &Chaos,
    scenario: &Scenario,
    folder: &Path,
    life: usize,
) -> Result<(), Violation> {
    let graph = suite.subject(scenario.seed, Some(folder))?.graph;
    // The other trigger is not meant to survive this in most modes, nor are answers without a journal.
    let config = suite.config(settings(scenario, life))?.commit(Commit::Checkpoint);
    let config = if graph.services().is_empty() { config } else { config.journal(true) };
    let runtime = tokio::runtime::Builder::new_current_thread().build().map_err(Violation::new)?;
    let running =
        runtime.block_on(internal::start(graph, config.store(folder.join("store")), None))?;
    let (job, spawner) = (running.handle(), runtime.handle().clone());
    std::thread::spawn(move || {
        let lines = std::io::stdin().lines().map_while(Result::ok);
        for (number, operator, request, timeout) in
            lines.filter_map(|line| serde_json::from_str::<Question>(&line).ok())
        {
            let job = job.clone();
            spawner.spawn(async move {
                tell(&News::Answer(number, relay(&job, operator, request, timeout).await))
            });
        }
        std::process::exit(1);
    });
    tell(&News::Started);
    tell(&News::Finished(runtime.block_on(running.wait())?));
    Ok(())
}

/// The parent's end of one child's pipes.
#[derive(Default)]
struct Line {
    questions: Option<mpsc::Sender<Question>>,
    open: BTreeMap<u64, WaitingCall>,
    asked: u64,
    has_started: bool,
    report: Option<Report>,
}

/// A child that ends when this is dropped.
struct Life(Child);

impl Drop for Life {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

/// Starts a child. The thread that it returns ends once all its news has been heard.
fn start(
    mut command: Command,
    errors: &Path,
    line: &Arc<Mutex<Line>>,
) -> std::io::Result<(Life, std::thread::JoinHandle<()>)> {
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(std::fs::File::create(errors)?)
        .spawn()?;
    let (mut input, output) =
        child.stdin.take().zip(child.stdout.take()).ok_or(std::io::ErrorKind::BrokenPipe)?;
    let (questions, asked) = mpsc::channel();
    *line.lock() = Line { questions: Some(questions), ..Line::default() };
    std::thread::spawn(move || {
        asked.iter().try_for_each(|it| writeln!(input, "{}", serde_json::json!(it)))
    });
    let line = line.clone();
    let listener = std::thread::spawn(move || {
        for text in BufReader::new(output).lines().map_while(Result::ok) {
            let line = &mut *line.lock();
            match text.split_once(MARK).and_then(|(_, news)| serde_json::from_str(news).ok()) {
                Some(News::Started) => line.has_started = true,
                Some(News::Answer(number, outcome)) => {
                    drop(line.open.remove(&number).map(|call| call.0.send(outcome)))
                }
                Some(News::Finished(report)) => line.report = Some(report),
                None => {}
            }
        }
    });
    Ok((Life(child), listener))
}

/// Kills one child for each fault of the scenario, and lets the last one finish.
pub(crate) fn run(
    suite: &Chaos,
    scenario: &Scenario,
    child: impl Fn(&Path, usize) -> Command,
) -> Result<Run, Violation> {
    let folder = tempfile::tempdir().map_err(Violation::new)?;
    let (subject, errors) =
        (suite.subject(scenario.seed, Some(folder.path()))?, folder.path().join("errors"));
    let (mut summary, mut timeline) = (Summary { seeds: 1, ..Summary::default() }, Vec::new());
    let line = Arc::<Mutex<Line>>::default();
    let send = |Order { operator, request, timeout, call }| {
        let line = &mut *line.lock();
        line.asked += 1;
        if line
            .questions
            .as_ref()
            .is_some_and(|it| it.send((line.asked, operator, request, timeout)).is_ok())
        {
            line.open.insert(line.asked, call);
        }
    };
    let pause = || tokio::time::sleep(Duration::from_millis(1));
    let lives = async {
        for life in 0..=scenario.faults.len() {
            let (mut child, listener) = start(child(folder.path(), life), &errors, &line)?;
            if let Some(fault) = scenario.faults.get(life) {
                // Most kills are to meet a job at work, and some its start.
                while life % 3 < 2 && !line.lock().has_started && !listener.is_finished() {
                    pause().await;
                }
                tokio::time::sleep(Duration::from_millis(5) + fault.after + fault.lasts).await;
                child.0.kill()?;
            }
            while !listener.is_finished() {
                pause().await;
            }
            let status = child.0.wait()?;
            timeline.push(format!("process {life} ended: {status}"));
            summary.faults += u64::from(status.code().is_none());
            if status.code().is_some_and(|code| code != 0) {
                break;
            }
        }
        Ok::<_, std::io::Error>(line.lock().report.take())
    };
    let outputs =
        match run_with_clients((suite, &subject), send, lives, |it| matches!(it, Ok(Some(_)))) {
            Ok(Ok(Some(report))) => subject.outputs(Some(report)),
            Ok(Ok(None)) => Err(format!(
                "a process failed: {}",
                std::fs::read_to_string(errors).unwrap_or_default()
            )),
            Ok(Err(error)) => return Err(Violation::new(error)),
            Err(message) => Err(message),
        };
    Ok(Run { summary, outputs, timeline })
}
