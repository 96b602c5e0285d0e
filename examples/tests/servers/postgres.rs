//! The PostgreSQL sink, on a server with default settings.

use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::json;
use standfast::{Config, IterSource, Job, Poison, PostgresSink, State, Tls, Update};

use crate::support::*;

struct Postgres {
    process: Option<Process>,
    scratch: Scratch,
    port: u16,
    flags: &'static str,
}

impl Postgres {
    fn new(scratch: Scratch, flags: &'static str) -> Self {
        scratch.write("password", "se'cret");
        let mut server = Self { process: None, scratch, port: free_port(), flags };
        let init =
            "-D data -U app --pwfile password -A scram-sha-256 -E UTF8 --no-locale --no-sync";
        succeeded(server.tool("initdb", init).output().unwrap());
        server.start();
        server
    }

    /// PostgreSQL refuses to run as root.
    fn tool(&self, name: &str, arguments: &str) -> Command {
        let folder = succeeded(Command::new("pg_config").arg("--bindir").output().unwrap());
        let mut command = self.scratch.command(&format!("{}/{name}", folder.trim()), arguments);
        if nix::unistd::geteuid().is_root() {
            let user = nix::unistd::User::from_name("nobody").unwrap().unwrap();
            for name in ["", "ca-node.key"].into_iter().filter(|it| self.scratch.path(it).exists())
            {
                chown(self.scratch.path(name), Some(user.uid.as_raw()), None).unwrap();
            }
            command.uid(user.uid.as_raw()).gid(user.gid.as_raw());
        }
        command
    }

    fn start(&mut self) {
        let line = format!(
            "-D data -h 127.0.0.1 -p {} --unix_socket_directories= {}",
            self.port, self.flags
        );
        self.process =
            Some(Process::start(&self.scratch, "postgres", &mut self.tool("postgres", &line)));
        until(|| self.try_query("SELECT 1").is_some());
    }

    /// An immediate shutdown, after which the server recovers as from a crash.
    fn crash(&mut self) {
        if let Some(process) = self.process.take() {
            signal(&process.0, Signal::SIGQUIT);
            process.ends_well();
        }
    }

    fn url(&self) -> String {
        format!("postgres://app:se%27cret@127.0.0.1:{}/postgres", self.port)
    }

    fn try_query(&self, sql: &str) -> Option<String> {
        let output =
            self.scratch.command("psql", "-XAt").args([&self.url(), "-c", sql]).output().unwrap();
        output.status.success().then(|| String::from_utf8(output.stdout).unwrap().trim().to_owned())
    }

    fn query(&self, sql: &str) -> String {
        self.try_query(sql).unwrap()
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        self.crash();
    }
}

#[derive(Clone, Serialize, Deserialize)]
struct Total {
    #[serde(rename = "wh\"o")]
    who: String,
    total: i64,
}

const COLUMNS: &str = r#""wh""o" text PRIMARY KEY, total bigint, note text DEFAULT 'kept'"#;

fn totals(count: i64, sink: PostgresSink) -> Job {
    let job = Job::new("totals");
    let add = |n: i64, mut total: State<i64>| {
        *total += n;
        Total { who: format!("k{}", n % 3), total: *total }
    };
    job.source("numbers", IterSource::new(0..count))
        .key_by(|n| n % 3)
        .stateful_map("sum", add)
        .sink("rows", sink);
    job
}

#[test]
fn the_ledger_is_exact_through_sigkills_and_a_crash_of_the_server() {
    let mut server = Postgres::new(Scratch::with_payments(4000), "");
    for input in ["0.jsonl", "1.jsonl", "2.jsonl"] {
        let plain = server.scratch.read(input);
        let odd = plain
            .replace("\"a1", r#""'); DROP TABLE ledger; --\"\\"#)
            .replace("\"a2", "\"账户 سلام 🙂")
            .replace("\"b3", r#""<script>\n$1"#);
        server.scratch.write(input, odd);
    }
    let flags = format!("{INPUTS} --output {} --config standfast.toml", server.url());
    let count = |server: &Postgres| {
        server.try_query("SELECT count(*) FROM ledger").map_or(0, |it| it.parse().unwrap())
    };
    for life in 0..10 {
        let (mode, parallelism) = (standfast::Mode::ALL[life % 5], [1, 3, 2][life % 3]);
        let commit = if life % 5 == 2 { "replicated" } else { "checkpoint" };
        let settings = format!(
            "parallelism = {parallelism}\nreplication.mode = '{mode}'\noutput.commit = '{commit}'\n\
             checkpoint = {{ store = 'store', interval = '50ms' }}"
        );
        server.scratch.write("standfast.toml", settings);
        let mut ledger =
            server.scratch.command(LEDGER, &format!("{flags} --rate 100 --kill-every 100ms"));
        let mut ledger = Process::start(&server.scratch, "ledger", &mut ledger);
        for round in 0..1 + usize::from(life % 4 == 0) {
            if round == 1 {
                server.crash();
                server.start();
            }
            let before: u32 = count(&server);
            until(|| count(&server) > before || ledger.0.try_wait().unwrap().is_some());
        }
        std::thread::sleep(Duration::from_millis(life as u64 * 13));
        assert!(ledger.0.try_wait().unwrap().is_none(), "{}", server.scratch.read("ledger.log"));
    }
    assert!(server.scratch.read("ledger.log").contains("will retry"));
    succeeded(server.scratch.command(LEDGER, &flags).output().unwrap());
    server.scratch.write("rows", server.query("SELECT row_to_json(ledger) FROM ledger"));
    server.scratch.check_ledger("rows");
}

#[tokio::test]
async fn the_sink_conforms() {
    let server = Postgres::new(Scratch::new(), "");
    let records: Vec<_> =
        (0..20).map(|total| Total { who: format!("it's {total}"), total }).collect();
    let visible = async || {
        let rows = server.query(r#"SELECT row_to_json(t) FROM "odd ""table" t"#);
        rows.lines().map(|row| serde_json::from_str(row).unwrap()).collect()
    };
    let sink = PostgresSink::new(&server.url(), "odd \"table").unwrap().create_table(COLUMNS);
    standfast_chaos::check_sink(sink, &records, visible).await.unwrap();
}

#[tokio::test]
async fn upserts_leave_the_last_value_of_each_key_over_tls() {
    let scratch = Scratch::new();
    let _ = scratch.authority("ca");
    std::fs::set_permissions(scratch.path("ca-node.key"), PermissionsExt::from_mode(0o600))
        .unwrap();
    let server = Postgres::new(
        scratch,
        "--ssl=on --ssl_cert_file=../ca-node.pem --ssl_key_file=../ca-node.key",
    );
    let sink = |tls| {
        PostgresSink::new(&server.url().replace(":se%27cret", ""), "totals")
            .unwrap()
            .password_file(server.scratch.path("password"))
            .create_table(COLUMNS)
            .upsert(["wh\"o"])
            .tls(tls)
    };
    let config = Config::new().parallelism(2).store(server.scratch.path("store"));

    let stranger = sink(server.scratch.authority("other"));
    let refused = failure_of(totals(10, stranger), Config::new().retry_for(Duration::ZERO)).await;
    assert!(refused.contains("certificate"), "{refused}");
    for count in [1000, 3000] {
        let job = totals(count, sink(Tls::trusting(server.scratch.path("ca.pem"))));
        within(job.start(config.clone()).await.unwrap().wait()).await.unwrap();
        let sum = |key: i64| format!("k{key}|{}|kept", (key..count).step_by(3).sum::<i64>());
        assert_eq!(server.query("SELECT * FROM totals ORDER BY 1"), [0, 1, 2].map(sum).join("\n"));
    }
}

#[tokio::test]
async fn what_does_not_belong_together_is_refused_with_the_cause() {
    let server = Postgres::new(Scratch::new(), "");
    let sink =
        |url: &str, table, columns| PostgresSink::new(url, table).unwrap().create_table(columns);
    let (url, plain) = (server.url(), r#""wh""o" text, total bigint"#);
    let stored = Config::new().store(server.scratch.path("store"));
    within(totals(10, sink(&url, "log", plain)).start(stored.clone()).await.unwrap().wait())
        .await
        .unwrap();
    server.query(&format!("CREATE TABLE other ({plain})"));
    let cases = [
        (
            sink(&url, "keyless", plain).upsert(["total"]),
            Config::new(),
            "no unique or exclusion constraint",
        ),
        (sink(&url, "log", plain), Config::new(), "a run with another store"),
        (sink(&url, "other", plain), stored.clone(), "but not to this table"),
        (sink(&url, "absent", plain), stored, "table \"absent\": it does not exist"),
        (
            sink(&url, "narrow", "total bigint"),
            Config::new(),
            "column \"wh\"o\" of relation \"narrow\" does not exist",
        ),
        (
            sink(&url.replace("cret", "x"), "log", plain),
            Config::new(),
            "password authentication failed",
        ),
    ];
    for (sink, config, why) in cases {
        let refused = failure_of(totals(20, sink), config).await;
        assert!(refused.contains(why), "{refused}");
    }
    assert_eq!(server.query("SELECT count(*) FROM log"), "10");
}

#[tokio::test]
async fn a_column_that_a_record_leaves_out_is_left_alone() {
    let (server, job) = (Postgres::new(Scratch::new(), ""), Job::new("test"));
    let rows = json!([{"id": 1, "a": 5}, {"id": 2, "b": 6}, {"id": 1, "b": 7}, {"id": 3, "a": 8}, {"id": 1, "a": 9}]);
    let rows = job.source("rows", IterSource::new(rows.as_array().unwrap().clone()));
    let sink = |table, key| {
        let columns = format!("id int {key}, a int NOT NULL DEFAULT -1, b int NOT NULL DEFAULT -2");
        PostgresSink::new(&server.url(), table).unwrap().create_table(&columns)
    };
    rows.clone().sink("inserts", sink("log", ""));
    rows.sink("upserts", sink("latest", "PRIMARY KEY").upsert(["id"]));
    within(job.start(Config::new()).await.unwrap().wait()).await.unwrap();
    assert_eq!(
        server.query("SELECT * FROM log ORDER BY 1, 2"),
        "1|-1|7\n1|5|-2\n1|9|-2\n2|-1|6\n3|8|-2"
    );
    assert_eq!(server.query("SELECT * FROM latest ORDER BY 1"), "1|9|7\n2|-1|6\n3|8|-2");
}

#[tokio::test]
async fn rows_whose_key_is_null_or_absent_are_not_taken_for_one() {
    let (server, job) = (Postgres::new(Scratch::new(), ""), Job::new("test"));
    let rows = json!([
        {"a": 1, "b": null, "n": 1}, {"a": 1, "b": null, "n": 2}, {"a": 1, "n": 3}, {"a": 1, "n": 4},
        {"a": 1, "b": "null", "n": 5}, {"a": 1, "b": "null", "n": 6},
    ]);
    let sink = PostgresSink::new(&server.url(), "pairs").unwrap();
    let sink = sink.create_table("a int, b text, n int, UNIQUE (a, b)").upsert(["a", "b"]);
    job.source("rows", IterSource::new(rows.as_array().unwrap().clone())).sink("upserts", sink);
    within(job.start(Config::new()).await.unwrap().wait()).await.unwrap();
    assert_eq!(server.query("SELECT n FROM pairs ORDER BY 1"), "1\n2\n3\n4\n6");
}

#[tokio::test]
async fn an_old_copy_of_the_store_is_refused() {
    let server = Postgres::new(Scratch::new(), "");
    let sink = || PostgresSink::new(&server.url(), "log").unwrap().create_table("n int");
    old_copy_is_refused(&server.scratch, sink).await;
    assert_eq!(server.query("SELECT count(*), count(DISTINCT n) FROM log"), "20|20");
}

impl Postgres {
    fn sink(&self, table: &str, columns: &str) -> PostgresSink {
        PostgresSink::new(&self.url(), table).unwrap().create_table(columns)
    }
}

#[tokio::test]
async fn a_row_that_the_table_will_never_take_goes_to_the_policy_for_poison() {
    let server = Postgres::new(Scratch::new(), "");
    let cases = [
        (json!({ "n": 3, "text": "a\u{0}b" }), "Unicode escape"),
        (json!({ "n": -3 }), "check constraint"),
        (json!({ "n": 1 }), "unique constraint"),
        (json!({ "n": "three" }), "invalid input syntax"),
        (json!({ "n": 3, "words": "'open" }), "syntax error in tsvector"),
        (json!({ "n": 3, "other": 1 }), "column \"other\""),
    ];
    for (index, (bad, because)) in cases.into_iter().enumerate() {
        let columns =
            "n int CHECK (n > 0) UNIQUE DEFERRABLE INITIALLY DEFERRED, text text, words tsvector";
        let rows = [json!({ "n": 1 }), json!({ "n": 2, "text": "b" }), bad, json!({ "n": 4 })];
        third_is_refused(rows, || server.sink(&format!("t{index}"), columns), because).await;
        assert_eq!(
            server.query(&format!("SELECT n, text FROM t{index} ORDER BY 1")),
            "1|\n2|b\n4|"
        );
    }
}

#[tokio::test]
async fn bytes_go_into_bytea_and_nan_is_a_poison_record() {
    #[derive(Clone, Serialize, Deserialize)]
    struct Row {
        one: Vec<u8>,
        many: Vec<Vec<u8>>,
        numbers: Vec<u8>,
        float: f64,
    }
    let server = Postgres::new(Scratch::new(), "");
    let rows = [0.1 + 0.2, f64::NAN].map(|float| Row {
        one: vec![1, 2, 255],
        many: vec![vec![], vec![7]],
        numbers: vec![7],
        float,
    });
    let sink = server.sink("t", "one bytea, many bytea[], numbers int[], float float8");
    let letters = deliver(&rows, sink, Config::new().poison(Poison::DeadLetter)).await.unwrap();
    assert!(letters.len() == 1 && letters[0].cause.contains("NaN"));
    assert_eq!(
        server.query("SELECT * FROM t"),
        r#"\x0102ff|{"\\x","\\x07"}|{7}|0.30000000000000004"#
    );
}

#[tokio::test]
async fn the_later_row_wins_whenever_the_server_holds_two_keys_equal() {
    let (server, id) = (Postgres::new(Scratch::new(), ""), "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11");
    let spelled = |n: u32| if n.is_multiple_of(2) { id.to_owned() } else { id.to_uppercase() };
    let mut rows = Vec::from_iter((0..5).map(|n| json!({ "id": spelled(n), "n": n })));
    rows.insert(2, json!({ "id": id.replace('-', ""), "other": 7 }));
    let sink = server.sink("t", "id uuid PRIMARY KEY, n int, other int").upsert(["id"]);
    deliver(&rows, sink, Config::new()).await.unwrap();
    assert_eq!(server.query("SELECT n, other FROM t"), "4|7");
}

#[tokio::test]
async fn a_domain_that_is_left_out_and_a_table_named_like_a_type_are_fine() {
    let server = Postgres::new(Scratch::new(), "");
    server.query("CREATE DOMAIN positive AS int NOT NULL DEFAULT 5 CHECK (VALUE > 0)");
    for table in ["line", "plain"] {
        deliver(&[json!({ "n": 1 })], server.sink(table, "n int, p positive"), Config::new())
            .await
            .unwrap();
        assert_eq!(server.query(&format!("SELECT * FROM {table}")), "1|5");
    }
}

#[tokio::test]
async fn many_sets_of_fields_cost_the_server_no_more_memory_than_their_bytes() {
    let server = Postgres::new(Scratch::new(), "--log_statement_stats=on");
    let columns = Vec::from_iter((0..9).map(|bit| format!("c{bit} int DEFAULT 0"))).join(", ");
    for (table, sets) in [("some", 128), ("many", 512)] {
        let row = |n: u32| {
            let ones = (0..9)
                .filter(|bit| (n % sets) >> bit & 1 == 1)
                .map(|bit| (format!("c{bit}"), json!(1 << bit)));
            serde_json::Value::from_iter(ones.chain([("n".to_owned(), json!(n))]))
        };
        let config = Config::new()
            .commit(standfast::Commit::Checkpoint)
            .checkpoint_interval(Duration::from_secs(600));
        let sink = server.sink(table, &format!("n int, {columns}"));
        deliver(&Vec::from_iter((0..20_000).map(row)), sink, config).await.unwrap();
        let right = format!(
            "SELECT count(DISTINCT n) FROM \"{table}\" WHERE n % {sets} = c0+c1+c2+c3+c4+c5+c6+c7+c8"
        );
        assert_eq!(server.query(&right), "20000");
    }
    let log = server.scratch.read("postgres.log");
    let sizes = log.lines().filter_map(|line| {
        line.trim_matches(['!', '\t', ' ']).strip_suffix(" kB max resident size")
    });
    let most = sizes.map(|size| size.parse::<u64>().unwrap()).max().unwrap();
    assert!(most < 100_000, "{most} kB");
}

#[tokio::test]
async fn a_database_that_is_restored_from_a_backup_is_refused() {
    let server = Postgres::new(Scratch::new(), "");
    let swap = async |restores| {
        for table in ["t", "standfast_progress"] {
            server.query(&match restores {
                false => format!("CREATE TABLE old_{table} AS TABLE {table}"),
                true => format!("TRUNCATE {table}; INSERT INTO {table} TABLE old_{table}"),
            });
        }
    };
    restored_backup_is_refused(|| server.sink("t", "n int CHECK (n <> 15)"), swap).await;
    assert_eq!(server.query("SELECT count(*), sum(n) FROM t"), "20|290");
}

#[tokio::test]
async fn it_works_behind_pgbouncer_in_transaction_mode() {
    let (server, port) = (Postgres::new(Scratch::new(), ""), free_port());
    let settings = format!(
        "[databases]\npostgres = host=127.0.0.1 port={}\n[pgbouncer]\nlisten_addr = 127.0.0.1\n\
         listen_port = {port}\nunix_socket_dir =\nauth_type = scram-sha-256\nauth_file = users\n\
         pool_mode = transaction\ndefault_pool_size = 2\nserver_round_robin = 1\n",
        server.port
    );
    server.scratch.write("pool.ini", settings);
    server.scratch.write("users", "\"app\" \"se'cret\"");
    let user = if nix::unistd::geteuid().is_root() { "-u nobody" } else { "" };
    let mut command = server.scratch.command("/usr/sbin/pgbouncer", &format!("{user} pool.ini"));
    let _pool = Process::start(&server.scratch, "pool", &mut command);
    until(|| std::net::TcpStream::connect(("127.0.0.1", port)).is_ok());

    let url = server.url().replace(&server.port.to_string(), &port.to_string());
    let sink = PostgresSink::new(&url, "t").unwrap().create_table("n int CHECK (n < 990)");
    let job = Job::new("test");
    let (input, numbers) = job.input::<u32>("numbers");
    numbers.rebalance("spread").map(|n| json!({ "n": n })).sink("rows", sink);
    let running = job.start(Config::new().parallelism(4).poison(Poison::DeadLetter)).await.unwrap();
    for n in 0..1000 {
        input.send(n).await.unwrap();
        tokio::time::sleep(Duration::from_micros(100)).await;
        if n == 500 {
            kill_each_task(&running).await;
        }
    }
    input.close();
    assert_eq!(within(running.wait()).await.unwrap().dead_letters, 10);
    assert_eq!(server.query("SELECT count(*), count(DISTINCT n) FROM t"), "990|990");
}

#[tokio::test]
async fn a_row_is_not_refused_for_want_of_a_later_one_and_a_row_policy_refuses() {
    let server = Postgres::new(Scratch::new(), "");
    server.query(
        "CREATE ROLE plain; GRANT CREATE ON SCHEMA public TO plain; \
         CREATE TABLE t (n int PRIMARY KEY, parent int REFERENCES t); GRANT ALL ON t TO plain; \
         ALTER TABLE t ENABLE ROW LEVEL SECURITY; CREATE POLICY p ON t USING (n <> 3)",
    );
    let rows = [
        json!({ "n": 1, "parent": 4 }),
        json!({ "n": 2 }),
        json!({ "n": 3 }),
        json!({ "n": 4, "parent": 4 }),
    ];
    let url = server.url() + "?options=-crole%3Dplain";
    third_is_refused(rows, || PostgresSink::new(&url, "t").unwrap(), "row-level security").await;
    assert_eq!(server.query("SELECT * FROM t ORDER BY 1"), "1|4\n2|\n4|4");
}

#[tokio::test]
async fn updates_are_applied_as_upserts_and_deletes() {
    let server = Postgres::new(Scratch::new(), "");
    let table =
        |name, columns| PostgresSink::new(&server.url(), name).unwrap().create_table(columns);
    rank_into(|| {
        table("ranks", "g int, rank int, n int, PRIMARY KEY (g, rank)").updates(["g", "rank"])
    })
    .await;
    let expected = LAST_RANKS.map(|(group, rank, n)| format!("{group}|{rank}|{n}")).join("\n");
    assert_eq!(server.query("SELECT * FROM ranks ORDER BY 1, 2"), expected);

    // A row that is refused has the batch written in pieces, and in order.
    let put = |key: serde_json::Value, n: i32| Update::put(key, json!({ "n": n }));
    let updates = [
        put(json!("a"), 1),
        put(json!({ "k": "b'" }), 2),
        Update::delete(json!("a")),
        put(json!("c"), -1),
        put(json!(null), 3),
        Update::delete(json!("b'")),
        put(json!("b'"), 4),
    ];
    let sink = table("letters", "k text PRIMARY KEY, n int CHECK (n > 0)").updates(["k"]);
    let letters = deliver(&updates, sink, Config::new().poison(Poison::DeadLetter)).await.unwrap();
    assert_eq!(
        (letters.len(), &*server.query("SELECT * FROM letters")),
        (2, "b'|4"),
        "{letters:?}"
    );
}

#[tokio::test]
async fn the_table_is_what_the_updates_give_one_by_one_wherever_batches_end() {
    #[derive(Clone, Serialize, Deserialize)]
    struct Row {
        #[serde(skip_serializing_if = "Option::is_none")]
        n: Option<i32>,
        #[serde(skip_serializing_if = "Option::is_none")]
        note: Option<String>,
    }
    let server = Postgres::new(Scratch::new(), "");
    let put =
        |key: i32, n, note: Option<&str>| Update::put(key, Row { n, note: note.map(Into::into) });
    let updates = [
        put(1, Some(1), Some("old")),
        put(1, Some(2), None),
        put(2, Some(1), Some("old")),
        Update::delete(2),
        put(2, Some(2), None),
        put(3, Some(1), None),
        put(3, None, Some("lacks n")),
    ];
    for batch_size in [1, 2, 7] {
        let (name, mut letters) = (format!("by_{batch_size}"), 0);
        for batch in updates.chunks(batch_size) {
            let sink = PostgresSink::new(&server.url(), &name)
                .unwrap()
                .create_table("k int PRIMARY KEY, n int NOT NULL, note text")
                .updates(["k"]);
            letters +=
                deliver(batch, sink, Config::new().poison(Poison::DeadLetter)).await.unwrap().len();
        }
        assert_eq!(
            (&*server.query(&format!("SELECT * FROM {name} ORDER BY k")), letters),
            ("1|2|\n2|2|\n3|1|", 1),
            "{name}"
        );
    }

    #[derive(Clone, Serialize, Deserialize)]
    struct Flat {
        #[serde(flatten)]
        row: Row,
    }
    server.query("CREATE TABLE flat (k int PRIMARY KEY, n int, note text, others text); INSERT INTO flat VALUES (1, 1, 'old', 'kept')");
    let sink = PostgresSink::new(&server.url(), "flat").unwrap().updates(["k"]);
    deliver(&[updates[1].clone().map(|row| Flat { row })], sink, Config::new()).await.unwrap();
    assert_eq!(server.query("SELECT * FROM flat"), "1|2||kept");
}
