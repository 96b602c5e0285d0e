//! JetStream as a source and a sink.

use std::time::Duration;

use async_nats::jetstream::{self, Context, stream};
use serde_json::json;
use standfast::format::Raw;
use standfast::{Commit, Config, Job, Mode, Nats, Poison};
use standfast_examples::ledger::{self, Payment, Posting};

use crate::support::*;

const URL_VARIABLE: &str = "LEDGER_NATS_URL";

struct Server {
    process: Option<Process>,
    scratch: Scratch,
    port: u16,
    flags: String,
}

impl Server {
    fn new(scratch: Scratch, flags: &str) -> Self {
        let mut server =
            Self { process: None, scratch, port: free_port(), flags: flags.to_owned() };
        server.restart();
        server
    }

    fn restart(&mut self) {
        self.process = None;
        let line = format!("-js -sd nats -a 127.0.0.1 -p {} {}", self.port, self.flags);
        self.process = Some(Process::start(
            &self.scratch,
            "nats",
            &mut self.scratch.command("nats-server", &line),
        ));
        until(|| std::net::TcpStream::connect(("127.0.0.1", self.port)).is_ok());
    }

    /// Lets it write out what it holds in memory.
    fn shut_down(&mut self) {
        signal(&self.process.as_ref().unwrap().0, Signal::SIGINT);
        self.process.take().unwrap().ends_well();
    }

    /// Runs a line of shell while the server is down.
    fn at_rest(&mut self, line: &str) {
        self.shut_down();
        succeeded(self.scratch.command("sh", "-c").arg(line).output().unwrap());
        self.restart();
    }

    fn url(&self) -> String {
        format!("nats://127.0.0.1:{}", self.port)
    }

    async fn admin(&self) -> Context {
        let options =
            async_nats::ConnectOptions::with_user_and_password("app".into(), "secret".into());
        let options = match self.flags.contains("--tls") {
            true => options.add_root_certificates(self.scratch.path("ca.pem")),
            false => options,
        };
        jetstream::new(options.connect(self.url()).await.unwrap())
    }

    /// A stream of the subjects under its name, which forgets an id almost at once.
    async fn create(&self, name: &str) -> stream::Stream {
        let (subjects, duplicate_window) = (vec![format!("{name}.>")], Duration::from_millis(100));
        let config =
            stream::Config { name: name.into(), subjects, duplicate_window, ..Default::default() };
        self.admin().await.create_stream(config).await.unwrap()
    }

    async fn publish(
        &self,
        subject: &'static str,
        payloads: impl IntoIterator<Item = impl ToString>,
    ) {
        let admin = self.admin().await;
        for payload in payloads {
            admin.publish(subject, payload.to_string().into()).await.unwrap().await.unwrap();
        }
    }

    async fn count(&self, name: &str) -> u64 {
        self.admin().await.get_stream(name).await.map_or(0, |it| it.cached_info().state.messages)
    }

    async fn messages(&self, name: &str) -> Vec<String> {
        let stream = self.admin().await.get_stream(name).await.unwrap();
        let mut all = Vec::new();
        for sequence in 1..=stream.cached_info().state.last_sequence {
            all.push(
                String::from_utf8(stream.get_raw_message(sequence).await.unwrap().payload.into())
                    .unwrap(),
            );
        }
        all
    }
}

/// The process that the test below starts and kills.
#[tokio::test]
#[ignore = "it is a part of another test, which runs it"]
async fn ledger_process() {
    let (url, job) = (std::env::var(URL_VARIABLE).unwrap(), Job::new("ledger"));
    let nats = Nats::new(&url);
    let inputs = ["A", "B", "C"].map(|name| job.source(name, nats.source::<Payment>(name)));
    let postings: standfast::Stream<Posting> =
        ledger::post(inputs.into_iter().reduce(standfast::Stream::merge).unwrap());
    postings.sink("out", nats.sink("OUT", "OUT.{task}"));
    let running = job.start(Config::from_file("standfast.toml").unwrap()).await.unwrap();
    tokio::spawn(standfast_examples::cli::kill_in_turn(
        running.handle(),
        Duration::from_millis(100),
    ));
    running.wait().await.unwrap();
}

#[tokio::test]
async fn from_stream_to_stream_is_exact_through_sigkills_and_a_restart_of_the_server() {
    const LIVES: usize = 10;
    let mut server = Server::new(Scratch::with_payments(3000), "");
    for name in ["A", "B", "C", "OUT"] {
        server.create(name).await;
    }
    let this = std::env::current_exe().unwrap();
    for life in 0..LIVES {
        let (mode, parallelism) = (Mode::ALL[life % 5], [1, 3, 2][life % 3]);
        let settings = format!(
            "parallelism = {parallelism}\nreplication.mode = '{mode}'\ncheckpoint = {{ store = 'store', interval = '50ms' }}"
        );
        server.scratch.write("standfast.toml", settings);
        let mut command = server
            .scratch
            .command(this.to_str().unwrap(), "--ignored --exact nats::ledger_process --nocapture");
        let mut ledger =
            Process::start(&server.scratch, "ledger", command.env(URL_VARIABLE, server.url()));
        let before = server.count("OUT").await;
        for (input, subject) in ["A.in", "B.in", "C.in"].into_iter().enumerate() {
            let payments = server.scratch.read(&format!("{input}.jsonl"));
            server.publish(subject, payments.lines().skip(life * 300).take(300)).await;
            if life % 4 == 1 && input == 1 {
                server.shut_down();
                server.restart();
            }
        }
        // All but the last are killed in the midst of publishing.
        let enough = if life + 1 < LIVES { before + 1 } else { 9000 };
        soon(async || {
            server.count("OUT").await >= enough || ledger.0.try_wait().unwrap().is_some()
        })
        .await;
        assert!(ledger.0.try_wait().unwrap().is_none(), "{}", server.scratch.read("ledger.log"));
    }
    server.scratch.write("rows", server.messages("OUT").await.join("\n"));
    server.scratch.check_ledger("rows");
}

#[tokio::test]
async fn source_and_sink_conform_over_tls_with_a_login() {
    let scratch = Scratch::new();
    let _ = scratch.authority("ca");
    let server = Server::new(
        scratch,
        "--tls --tlscert ca-node.pem --tlskey ca-node.key --user app --pass secret",
    );
    let tls = standfast::Tls::trusting(server.scratch.path("ca.pem"));
    let nats = |password| Nats::new(&server.url()).tls(tls.clone()).login("app", password);
    server.create("S").await;
    let records: Vec<u32> = (0..20).collect();
    let visible = async || {
        // So that the server has forgotten every id.
        tokio::time::sleep(Duration::from_millis(300)).await;
        server.messages("S").await.iter().map(|it| it.parse().unwrap()).collect()
    };
    standfast_chaos::check_sink(nats("secret").sink("S", "S.out"), &records, visible)
        .await
        .unwrap();
    standfast_chaos::check_source(nats("secret").source("S"), &records).await.unwrap();

    let job = Job::new("test");
    job.source("in", nats("wrong").source::<u32>("S")).discard();
    let refused = failure_of(job, Config::new()).await;
    assert!(refused.contains("authorization violation"), "{refused}");
}

#[tokio::test]
async fn messages_that_expired_unread_are_an_error_with_their_number() {
    let server = Server::new(Scratch::new(), "");
    let (stream, nats) = (server.create("S").await, Nats::new(&server.url()));
    let config = Config::new()
        .store(server.scratch.path("store"))
        .commit(Commit::Replicated)
        .poison(Poison::DeadLetter);
    let job = |source| {
        let job = Job::new("test");
        let outputs =
            (job.source("in", source).output("out"), job.dead_letters().output("letters"));
        (job, outputs)
    };
    server.publish("S.in", ["1", "oops", "3"]).await;
    let (first, (mut numbers, mut letters)) = job(nats.source::<u32>("S"));
    let running = first.start(config.clone()).await.unwrap();
    assert_eq!((numbers.next().await, numbers.next().await), (Some(Ok(1)), Some(Ok(3))));
    assert_eq!(letters.next().await.unwrap().unwrap().position, "S:2");
    running.stop().await.unwrap();

    server.publish("S.in", 4..=20).await;
    stream.purge().keep(5).await.unwrap();
    let refused = failure_of(job(nats.source("S")).0, config.clone()).await;
    assert!(refused.contains("12 messages of stream `S`, from 4 to 15, expired"), "{refused}");
    let (skipping, (mut numbers, _)) = job(nats.source("S").skip_gaps());
    let _running = skipping.start(config).await.unwrap();
    assert_eq!(numbers.next().await, Some(Ok(16)));
}

#[tokio::test]
async fn a_sink_refuses_a_subject_that_is_not_its_own() {
    let server = Server::new(Scratch::new(), "");
    server.create("S").await;
    server.publish("S.taken", ["1"]).await;
    let cases = [
        ("S.taken", 1, "a subject of its own"),
        ("S.free", 2, "put `{task}` in the subject"),
        ("S.a b\r\n", 1, "not a subject"),
    ];
    for (subject, parallelism, why) in cases {
        let job = Job::new("test");
        job.source("in", standfast::IterSource::new(0..5))
            .rebalance("spread")
            .sink("out", Nats::new(&server.url()).sink("S", subject));
        let refused = failure_of(job, Config::new().parallelism(parallelism)).await;
        assert!(refused.contains(why), "{refused}");
    }
    assert_eq!(server.count("S").await, 1);
}

#[tokio::test]
async fn an_old_copy_of_the_store_is_refused() {
    let server = Server::new(Scratch::new(), "");
    server.create("S").await;
    old_copy_is_refused(&server.scratch, || Nats::new(&server.url()).sink("S", "S.out")).await;
    assert_eq!(server.count("S").await, 20);
}

#[tokio::test]
async fn a_message_over_the_size_limit_goes_to_the_policy_for_poison() {
    let server = Server::new(Scratch::new(), "");
    server.create("WIDE").await;
    let narrow = server.create("NARROW").await.cached_info().config.clone();
    server
        .admin()
        .await
        .update_stream(stream::Config { max_message_size: 1000, ..narrow })
        .await
        .unwrap();
    // The first would fit but for its headers.
    for (name, bytes) in [("WIDE", (1 << 20) - 20), ("NARROW", 2000)] {
        let records = [json!(1), json!(2), json!("x".repeat(bytes)), json!(4)];
        third_is_refused(
            records,
            || Nats::new(&server.url()).sink(name, &format!("{name}.out")),
            "size limit",
        )
        .await;
        assert_eq!(server.messages(name).await, ["1", "2", "4"]);
    }
}

#[tokio::test]
async fn a_stream_that_is_restored_from_a_backup_is_refused() {
    let mut server = Server::new(Scratch::new(), "");
    server.create("S").await;
    let nats = Nats::new(&server.url());
    let swap = async |restores| {
        server.at_rest(if restores { "rm -r nats && mv backup nats" } else { "cp -r nats backup" })
    };
    restored_backup_is_refused(|| nats.sink("S", "S.out"), swap).await;
    assert_eq!(server.count("S").await, 20);
}

#[tokio::test]
async fn a_stream_is_known_by_its_messages_and_not_by_when_it_was_created() {
    let mut server = Server::new(Scratch::new(), "");
    server.create("S").await;
    let config = Config::new().store(server.scratch.path("store")).commit(Commit::Replicated);
    let next = async |server: &Server| {
        let job = Job::new("test");
        let mut output =
            job.source("in", Nats::new(&server.url()).source::<u32>("S")).output("out");
        let running = job.start(config.clone()).await?;
        let number = within(output.next()).await.unwrap()?;
        running.stop().await.map(|_| number)
    };
    server.publish("S.in", [1]).await;
    assert_eq!(next(&server).await, Ok(1));

    // Servers up to 2.14 give a stream a new time if it is edited between two restarts. Here its
    // messages are moved into a new stream, which comes to the same on any version.
    server.at_rest("cp -r nats/jetstream/*/streams/S/msgs .");
    tokio::time::sleep(Duration::from_millis(1100)).await;
    server.admin().await.delete_stream("S").await.unwrap();
    server.create("S").await;
    server.at_rest("cp -r msgs nats/jetstream/*/streams/S");
    server.publish("S.in", [2]).await;
    assert_eq!(next(&server).await, Ok(2));

    server.admin().await.delete_stream("S").await.unwrap();
    server.create("S").await;
    server.publish("S.in", 10..20).await;
    assert!(
        next(&server).await.unwrap_err().to_string().contains("an earlier stream of this name")
    );
}

#[tokio::test]
async fn a_stream_with_three_replicas_gets_each_record_once_and_serves_others_too() {
    let routes = [(); 3].map(|()| format!("nats://127.0.0.1:{}", free_port()));
    let flags = |node: usize| {
        format!(
            "--name n{node} --cluster_name c --cluster {} --routes {}",
            routes[node],
            routes.join(",")
        )
    };
    let mut servers = [0, 1, 2].map(|node| Server::new(Scratch::new(), &flags(node)));
    let settings = stream::Config {
        name: "S".into(),
        subjects: vec!["S.>".into()],
        num_replicas: 3,
        ..Default::default()
    };
    let mut admin = servers[0].admin().await;
    admin.set_timeout(Duration::from_millis(500));
    soon(async || admin.create_stream(settings.clone()).await.is_ok()).await;

    let job = Job::new("test");
    let (input, numbers) = job.input::<u32>("numbers");
    let urls = Vec::from_iter(servers.iter().map(Server::url)).join(",");
    numbers.rebalance("spread").sink("out", Nats::new(&urls).sink("S", "S.{task}"));
    let running = job.start(Config::new().parallelism(2)).await.unwrap();
    for round in 0..10 {
        for number in 60 * round..60 * round + 60 {
            input.send(number).await.unwrap();
        }
        match round {
            3 => kill_each_task(&running).await,
            6 => servers[1].restart(),
            _ => {}
        }
        soon(async || {
            async { admin.publish("S.other", "other".into()).await?.await }.await.is_ok()
        })
        .await;
    }
    input.close();
    assert!(within(running.wait()).await.unwrap().failovers > 0);
    let messages = servers[0].messages("S").await;
    let (even, odd): (Vec<u32>, Vec<_>) =
        messages.iter().filter_map(|it| it.parse::<u32>().ok()).partition(|n| n % 2 == 0);
    assert!(even.into_iter().eq((0..600).step_by(2)) && odd.into_iter().eq((1..600).step_by(2)));
}

#[tokio::test]
async fn bytes_that_are_not_text_go_through_a_store_and_a_stream() {
    let server = Server::new(Scratch::new(), "");
    let (nats, records) = (Nats::new(&server.url()), [vec![0, 255, 192], b"text".to_vec()]);
    server.create("RAW").await;
    let config = Config::new().store(server.scratch.path("store")).mode(Mode::Changelog);
    deliver(&records, nats.sink("RAW", "RAW.0").format(Raw), config).await.unwrap();
    let job = Job::new("test");
    let mut output = job.source("in", nats.source::<Vec<u8>>("RAW").format(Raw)).output("out");
    let _running = job.start(Config::new()).await.unwrap();
    for record in records {
        assert_eq!(within(output.next()).await, Some(Ok(record)));
    }
}
