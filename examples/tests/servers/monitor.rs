//! The monitor's routes, as Prometheus and a browser see them.

use std::io::{BufRead, BufReader, Write};
use std::process::{ChildStdin, ChildStdout, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use serde_json::{Value, json};
use standfast::{
    Batch, Config, Failure, Input, Job, Mode, Part, Running, Source, State, Timestamp, Watermarks,
};

use crate::support::*;

const ODD_NAME: &str = r#"<img src=x onerror="window.hacked=1">\ {a="b"}"#;

async fn start() -> (Running, [Input<i64>; 2], String) {
    let (job, address) = (Job::new("<b>shop</b>"), format!("127.0.0.1:{}", free_port()));
    let [(east, from_east), (west, from_west)] =
        ["east", "west"].map(|name| job.input::<i64>(name));
    let timed = |stream: standfast::Stream<i64>| {
        stream.event_time(Watermarks::ordered(), |&it| Timestamp::from_millis(it))
    };
    let count = |_, mut count: State<u64>| *count += 1;
    timed(from_east)
        .merge(timed(from_west))
        .key_by(|it| it % 5)
        .stateful_map(ODD_NAME, count)
        .for_each("end", drop);
    let config = Config::new()
        .monitor(&address)
        .monitor_slack(Duration::from_secs(1))
        .checkpoint_interval(Duration::from_millis(200));
    (job.start(config).await.unwrap(), [east, west], address)
}

#[tokio::test]
async fn promtool_accepts_the_metrics_and_health_names_the_source_that_holds_the_watermark() {
    let (running, [east, west], address) = start().await;
    east.send(1000).await.unwrap();
    west.send(9000).await.unwrap();
    running.faults().kill_primary(ODD_NAME).await.unwrap();
    let held = "the source east[0] holds the watermark";
    soon(async || {
        get(&address, "/healthz").is_some_and(|(status, text)| status == 503 && text.contains(held))
    })
    .await;
    east.send(9000).await.unwrap();
    soon(async || {
        get(&address, "/healthz")
            .is_some_and(|(status, text)| status == 200 && text.starts_with("ok"))
    })
    .await;

    let (_, metrics) = get(&address, "/metrics").unwrap();
    let labels = r#"{pipeline="<b>shop</b>",operator="<img src=x onerror=\"window.hacked=1\">\\ {a=\"b\"}",task="0"}"#;
    for line in [
        format!("standfast_task_epoch{labels} 2"),
        format!("standfast_task_watermark_timestamp_seconds{labels} 9"),
    ] {
        assert!(metrics.lines().any(|it| it == line), "{line} is not in {metrics}");
    }
    assert!(metrics.contains("standfast_last_failover_gap_seconds{"));
    let scratch = Scratch::new();
    scratch.write("metrics", metrics);
    let input = std::fs::File::open(scratch.path("metrics")).unwrap();
    assert_eq!(
        succeeded(scratch.command("promtool", "check metrics").stdin(input).output().unwrap()),
        ""
    );

    let taken = failure_of(
        {
            let job = Job::new("second");
            job.input::<u8>("in").1.discard();
            job
        },
        Config::new().monitor(&address),
    )
    .await;
    assert!(taken.contains("`monitor.listen`: cannot listen"), "{taken}");
    running.stop().await.unwrap();
    assert_eq!(get(&address, "/healthz"), None);
}

#[test]
fn the_alert_rules_pass_their_tests() {
    let line = concat!("test rules ", env!("CARGO_MANIFEST_DIR"), "/alerts/tests.yml");
    assert!(
        succeeded(Scratch::new().command("promtool", line).output().unwrap()).contains("SUCCESS")
    );
}

#[tokio::test]
async fn requests_are_counted_by_outcome_through_a_failover_and_the_page_plots_them() {
    let (job, address) = (Job::new("shop"), format!("127.0.0.1:{}", free_port()));
    let (sums, _) = job.service("sums", |more: u64, mut sum: State<u64>| *sum += more);
    let running = job.start(Config::new().monitor(&address)).await.unwrap();
    let scratch = Scratch::new();
    let mut browser = Browser::open(&scratch, &format!("http://{address}/"));
    until(|| browser.texts("h1") == ["shop"]);
    for number in 0..20u64 {
        sums.ask(0u8, number).once(number.to_string()).await.unwrap();
        if number == 10 {
            running.faults().kill_primary("sums").await.unwrap();
        }
    }
    sums.ask(0, 99).once("0").await.unwrap_err();
    assert!(running.report().failovers == 1);

    let (_, metrics) = get(&address, "/metrics").unwrap();
    let labels = r#"{pipeline="shop",operator="sums",message="u64",outcome="#;
    for line in [
        format!(r#"standfast_requests_total{labels}"ok"}} 20"#),
        format!(r#"standfast_requests_total{labels}"conflict"}} 1"#),
        format!(r#"standfast_request_duration_seconds_bucket{labels}"ok",le="10"}} 20"#),
        format!(r#"standfast_request_duration_seconds_count{labels}"ok"}} 20"#),
    ] {
        assert!(metrics.lines().any(|it| it == line), "{line} is not in {metrics}");
    }
    scratch.write("metrics", metrics);
    let input = std::fs::File::open(scratch.path("metrics")).unwrap();
    assert_eq!(
        succeeded(scratch.command("promtool", "check metrics").stdin(input).output().unwrap()),
        ""
    );

    until(|| browser.texts("#requests td:nth-child(3)") == ["1", "20"]);
    assert!(!browser.texts("#rates-title")[0].ends_with(" to 0"));

    let probe = |route| get(&address, route).unwrap().0;
    soon(async || probe("/readyz") == 200).await;
    running.withdraw().await;
    assert_eq!((probe("/livez"), probe("/readyz")), (200, 503));
    sums.ask(0, 1).await.unwrap();
}

#[derive(Clone, Default, serde::Serialize, serde::Deserialize)]
struct Patient;

impl standfast::Actor for Patient {
    type Key = String;
}

impl standfast::Handles<u8> for Patient {
    type Answer = standfast::Result<()>;

    async fn handle(&mut self, _: u8, cx: &standfast::Cx<Self>) -> Self::Answer {
        cx.effect("lab", |_| async { Err(Failure::transient("it is down")) }).await
    }
}

#[tokio::test]
async fn the_page_shows_effects_and_handlers_that_wait_but_no_route_names_an_instance() {
    let (job, address) = (Job::new("clinic"), format!("127.0.0.1:{}", free_port()));
    let patients = job.actor::<Patient>("patients").handles::<u8>().add();
    let running = job.start(Config::new().monitor(&address)).await.unwrap();
    patients.tell("Ada Byron".into(), 0).await.unwrap();
    let scratch = Scratch::new();
    let mut browser = Browser::open(&scratch, &format!("http://{address}/"));
    until(|| browser.texts("#waiting b") == ["patients u8"]);
    assert_eq!(browser.texts("#effects td")[..2], ["patients lab", "retried"]);
    assert!(format!("{:?}", running.snapshot()).contains("Ada Byron"));
    for route in ["/page.json", "/healthz", "/metrics", "/readyz", "/livez"] {
        assert!(!get(&address, route).unwrap().1.contains("Ada"), "{route}");
    }
    scratch.write("metrics", running.metrics());
    let input = std::fs::File::open(scratch.path("metrics")).unwrap();
    assert_eq!(
        succeeded(scratch.command("promtool", "check metrics").stdin(input).output().unwrap()),
        ""
    );
}

/// Headless Chromium, spoken to over a pipe.
struct Browser {
    _process: Process,
    to: ChildStdin,
    from: BufReader<ChildStdout>,
    session: Value,
}

impl Browser {
    fn open(scratch: &Scratch, url: &str) -> Self {
        let flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking \
                     --disable-component-update --disable-sync --user-data-dir=profile --remote-debugging-pipe \
                     '--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1'";
        let as_root = if nix::unistd::geteuid().is_root() { "--no-sandbox" } else { "" };
        let line = format!("exec chromium {flags} {as_root} 3<&0 4>&1 >/dev/null");
        let mut child = scratch
            .command("sh", "-c")
            .arg(line)
            .stdin(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        let (to, from) =
            (child.stdin.take().unwrap(), BufReader::new(child.stdout.take().unwrap()));
        let mut browser = Self { _process: Process(child), to, from, session: "".into() };
        let target = browser.ask("Target.createTarget", json!({ "url": url }))["targetId"].take();
        browser.session = browser.ask("Target.attachToTarget", json!({ "targetId": target, "flatten": true }))["sessionId"].take();
        browser
    }

    fn ask(&mut self, method: &str, parameters: Value) -> Value {
        let request =
            json!({ "id": 1, "sessionId": self.session, "method": method, "params": parameters });
        self.to.write_all(format!("{request}\0").as_bytes()).unwrap();
        loop {
            let mut message = Vec::new();
            assert!(self.from.read_until(0, &mut message).unwrap() > 0, "Chromium has ended");
            let mut message: Value = serde_json::from_slice(&message[..message.len() - 1]).unwrap();
            if message["id"] == 1 {
                return message["result"].take();
            }
        }
    }

    fn evaluate(&mut self, expression: &str) -> Value {
        self.ask("Runtime.evaluate", json!({ "expression": expression, "returnByValue": true }))["result"]["value"].take()
    }

    fn texts(&mut self, selector: &str) -> Vec<String> {
        let texts = self.evaluate(&format!(
            "[...document.querySelectorAll('{selector}')].map(it => it.textContent)"
        ));
        serde_json::from_value(texts).unwrap_or_default()
    }
}

#[tokio::test]
async fn the_page_follows_a_failover_and_shows_markup_as_text() {
    let ((running, [east, _west], address), scratch) = (start().await, Scratch::new());
    let mut browser = Browser::open(&scratch, &format!("http://{address}/"));
    until(|| browser.texts(".operator b") == ["east", "west", ODD_NAME, "end"]);
    assert_eq!(browser.texts(".epoch"), ["epoch 1"; 4]);
    let (primary, standby) = (
        browser.texts(".task .primary").remove(2),
        browser.texts(".task .seat:not(.primary)").remove(2),
    );
    assert_ne!(primary, standby);

    east.send(1).await.unwrap();
    running.faults().kill_primary(ODD_NAME).await.unwrap();
    until(|| {
        browser
            .texts("#timeline li")
            .iter()
            .any(|line| line.contains(&format!("{ODD_NAME}[0] works again")))
    });
    assert_eq!(browser.texts(".epoch")[2], "epoch 2");
    assert_eq!(browser.texts(".task .primary")[2], standby);
    assert_eq!(browser.texts("h1"), ["<b>shop</b>"]);
    assert_eq!(browser.evaluate("[document.images.length, typeof hacked, document.querySelectorAll('#edges path').length]"), json!([0, "undefined", 3]));
    until(|| {
        browser.texts("#strip line.bad").len() == 1 && !browser.texts("#strip line.good").is_empty()
    });

    drop(running);
    until(|| browser.texts("#verdict")[0].contains("out of date"));
}

/// Gives its record only the first time, so that after a rollback the job's count stays down.
struct Once(AtomicBool);

impl Source for Once {
    type Record = u8;
    type Position = ();
    type Reader = ();

    async fn open(&self, (): (), _: Part) -> Result<(), Failure> {
        Ok(())
    }

    async fn read(&self, (): &mut (), batch: &mut Batch<u8>) -> Result<(), Failure> {
        if self.0.swap(true, SeqCst) {
            std::future::pending::<()>().await;
        }
        batch.push(1);
        Ok(())
    }
}

#[tokio::test]
async fn a_rollback_does_not_lower_a_counter() {
    let (job, address) = (Job::new("counted"), format!("127.0.0.1:{}", free_port()));
    job.source("in", Once(AtomicBool::new(false))).for_each("end", drop);
    let hourly = Config::new().checkpoint_interval(Duration::from_secs(3600));
    let running = job.start(hourly.mode(Mode::None).monitor(&address)).await.unwrap();
    let sample = "standfast_records_in_total{pipeline=\"counted\"} 1\n";
    let is_shown = || get(&address, "/metrics").unwrap().1.contains(sample);
    soon(async || is_shown()).await;

    running.faults().kill_primary("end").await.unwrap();
    soon(async || running.report().records_in == 0).await;
    assert!(running.report().rollbacks == 1 && is_shown());
}
