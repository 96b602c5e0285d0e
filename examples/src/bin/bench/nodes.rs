//! Workloads on a cluster of processes, each of which is this program again.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::thread::sleep;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use parking_lot::Mutex;
use serde_json::{Value, json};
use standfast::{Config, WriteAhead};
use standfast_examples::cli::Outcome;

use crate::latency::{self, Arrivals, Kills};

/// A child that does not outlive the benchmark.
struct Process(Child);

impl Drop for Process {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

/// A new etcd takes up to a second to elect itself, which is no part of a job's time.
fn await_health(etcd: &mut Process, address: SocketAddr) -> Outcome {
    const TIMEOUT: Duration = Duration::from_secs(20);
    let ask = || {
        let mut stream = TcpStream::connect(address)?;
        stream.set_read_timeout(Some(TIMEOUT))?;
        stream.write_all(b"GET /health HTTP/1.0\r\n\r\n")?;
        io::read_to_string(stream)
    };
    let start = Instant::now();
    while !ask().is_ok_and(|answer| answer.contains(r#""health":"true""#)) {
        if etcd.0.try_wait()?.is_some() || start.elapsed() > TIMEOUT {
            return Err("`etcd` has started, but has not become healthy".into());
        }
        sleep(Duration::from_millis(10));
    }
    Ok(())
}

pub struct Cluster {
    nodes: u64,
    /// What the settings file leaves open.
    variables: Vec<(&'static str, String)>,
    _etcd: Option<Process>,
}

impl Cluster {
    /// Starts an etcd in `folder`, unless the settings name one.
    pub fn new(nodes: u64, file: Option<&Path>, folder: &Path) -> Outcome<Self> {
        let settings: toml::Table =
            file.map_or(Ok(String::new()), std::fs::read_to_string)?.parse()?;
        let is_set = |section: &str, key: &str| {
            let variable = format!("STANDFAST_{section}_{key}").to_uppercase();
            settings.get(section).and_then(|it| it.get(key)).is_some()
                || std::env::var_os(variable).is_some()
        };
        let mut variables = vec![
            ("STANDFAST_CLUSTER_NAME", format!("bench-{:x}", fastrand::u64(..))),
            ("STANDFAST_CLUSTER_LISTEN", "127.0.0.1:0".to_owned()),
            ("STANDFAST_CLUSTER_MIN_NODES", nodes.to_string()),
        ];
        if !is_set("checkpoint", "store") {
            variables
                .push(("STANDFAST_CHECKPOINT_STORE", folder.join("store").display().to_string()));
        }
        let mut etcd = None;
        if !is_set("cluster", "etcd") {
            let ports = [TcpListener::bind("127.0.0.1:0")?, TcpListener::bind("127.0.0.1:0")?];
            let addresses = [ports[0].local_addr()?, ports[1].local_addr()?];
            let [client, peer] = addresses.map(|it| format!("http://{it}"));
            drop(ports);
            let mut command = Command::new("etcd");
            command.current_dir(folder).stderr(Stdio::null());
            command.args(["--listen-client-urls", &client, "--advertise-client-urls", &client]);
            command.args(["--listen-peer-urls", &peer, "--initial-advertise-peer-urls", &peer]);
            let started = command.arg(format!("--initial-cluster=default={peer}")).spawn();
            let started = started.map_err(|it| {
                format!("cannot start `etcd`, and `cluster.etcd` names none: {it}")
            })?;
            await_health(etcd.insert(Process(started)), addresses[0])?;
            variables.push(("STANDFAST_CLUSTER_ETCD", client));
        }
        Ok(Self { nodes, variables, _etcd: etcd })
    }

    fn start(&self, node: u64) -> Outcome<(Process, impl Iterator<Item = String> + use<>)> {
        let mut command = Command::new(std::env::current_exe()?);
        command
            .args(std::env::args_os().skip(1))
            .arg("--as-node")
            .envs(self.variables.iter().cloned());
        let mut child = command
            .env("STANDFAST_CLUSTER_NODE", node.to_string())
            .stdout(Stdio::piped())
            .spawn()?;
        let lines =
            BufReader::new(child.stdout.take().ok_or("no pipe")?).lines().map_while(Result::ok);
        Ok((Process(child), lines))
    }

    /// Each node counts what its own sink tasks committed.
    pub fn keyed_sum(&self, records: u64) -> Outcome<Value> {
        let nodes = (0..self.nodes).map(|node| self.start(node)).collect::<Outcome<Vec<_>>>()?;
        let figures = nodes.into_iter().map(|(_node, mut lines)| {
            Ok(serde_json::from_str(&lines.next().ok_or("a node failed")?)?)
        });
        let figures = figures.collect::<Outcome<Vec<Value>>>()?;
        let each = |name: &'static str| figures.iter().filter_map(move |it| it[name].as_u64());
        if each("committed").sum::<u64>() != records {
            return Err("the nodes' sinks did not commit each record once".into());
        }
        Ok(json!({
            "bench": "keyed-sum",
            "nodes": self.nodes,
            "records": records,
            "records_per_s": each("records_per_s").min(),
            "checksum": each("checksum").fold(0, u64::wrapping_add),
            "peak_rss_mib": each("peak_rss_mib").max(),
        }))
    }

    /// Again and again, kills or freezes the process that has the first task of `sum`.
    pub fn failover(&self, keys: u64, kills: u64, freeze: bool) -> Outcome<Value> {
        let heard = Arc::<Mutex<Heard>>::default();
        let start = |node| {
            let ((process, lines), heard) = (self.start(node)?, heard.clone());
            std::thread::spawn(move || lines.for_each(|line| heard.lock().take(&line)));
            Outcome::Ok(process)
        };
        let mut nodes = (0..self.nodes).map(start).collect::<Outcome<Vec<_>>>()?;
        let wait = |nodes: &mut [Process], holds: &dyn Fn(&Heard) -> bool| {
            let seen = heard.lock().arrivals.last;
            while !Some(heard.lock()).is_some_and(|it| it.arrivals.last > seen && holds(&it)) {
                sleep(Duration::from_millis(2));
                if nodes
                    .iter_mut()
                    .any(|it| it.0.try_wait().is_ok_and(|it| it.and_then(|it| it.code()).is_some()))
                {
                    return Err("a node failed".into());
                }
            }
            Outcome::Ok(())
        };
        let mut figures = Kills::default();
        for _ in 0..kills {
            let rest = Duration::from_millis(fastrand::u64(1000..2000));
            wait(&mut nodes, &|it| it.is_protected(self.nodes) && it.changed.elapsed() > rest)?;
            let (victim, killed) = (heard.lock().layout[0][0], Instant::now());
            let pid = Pid::from_raw(nodes[victim].0.id() as i32);
            kill(pid, if freeze { Signal::SIGSTOP } else { Signal::SIGKILL })?;
            let has_moved = |it: &Heard| !it.layout.iter().flatten().any(|&node| node == victim);
            wait(&mut nodes, &|it| {
                has_moved(it) && (self.nodes == 2 || it.is_protected(self.nodes - 1))
            })?;
            figures.unprotected.push(killed.elapsed());
            wait(&mut nodes, &|_| true)?;
            let arrivals = &heard.lock().arrivals;
            figures.quiet.push(
                arrivals.longest_pause(killed - rest / 2, killed - Duration::from_millis(20)),
            );
            figures.gaps.push(arrivals.longest_pause(killed, Instant::now()));
            match freeze {
                true => kill(pid, Signal::SIGCONT)?,
                false => nodes[victim] = start(victim as u64)?,
            }
        }
        let mut figures = figures.summary(keys);
        figures["nodes"] = self.nodes.into();
        Ok(figures)
    }
}

/// What the nodes have printed.
struct Heard {
    arrivals: Arrivals,
    /// For each task, from the first of `sum`: the nodes of its primary and its standbys.
    layout: Vec<Vec<usize>>,
    changed: Instant,
}

impl Default for Heard {
    fn default() -> Self {
        Self { arrivals: Arrivals::default(), layout: Vec::new(), changed: Instant::now() }
    }
}

impl Heard {
    fn take(&mut self, line: &str) {
        if let Ok(number) = line.parse() {
            self.arrivals.note(number);
        } else if let Ok(layout) = serde_json::from_str(line) {
            (self.layout, self.changed) = (layout, Instant::now());
        }
    }

    /// Whether each task has a standby, or as in `changelog` all nodes share the work without.
    fn is_protected(&self, nodes: u64) -> bool {
        let used: std::collections::BTreeSet<_> = self.layout.iter().flatten().collect();
        let has = |standbys: bool| self.layout.iter().all(|seats| (seats.len() > 1) == standbys);
        !used.is_empty()
            && ((has(true) && used.len() as u64 == nodes.min(2 * self.layout.len() as u64))
                || has(false))
    }
}

/// One node of `failover`. It prints the last record of each commit, and while it supervises, each
/// new layout.
pub async fn failover_node(config: Config, keys: u64) -> Outcome {
    let (job, numbers) = latency::sum_job(keys, &latency::steady_after(keys), true);
    let print = WriteAhead::new(async |batch: Vec<u64>| {
        let last = batch.last().copied().unwrap_or_default();
        Ok(std::io::Write::write_all(&mut std::io::stdout(), format!("{last}\n").as_bytes())?)
    });
    numbers.sink("output", print);
    let running = job.start(config).await?;
    let (handle, mut shown) = (running.handle(), Value::Null);
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(Duration::from_millis(10)).await;
            let mut snapshot = handle.snapshot();
            snapshot.tasks.sort_by_key(|task| task.name.operator() != "sum");
            let seats = |task: &standfast::TaskSnapshot| -> Vec<usize> {
                [&task.primary]
                    .into_iter()
                    .chain(&task.standbys)
                    .filter_map(|it| it.parse().ok())
                    .collect()
            };
            let layout = json!(snapshot.tasks.iter().map(seats).collect::<Vec<_>>());
            let is_news = snapshot.node == snapshot.supervisor
                && snapshot.tasks.iter().all(|it| it.joining.is_empty());
            if is_news && layout != shown {
                println!("{layout}");
                shown = layout;
            }
        }
    });
    running.wait().await?;
    Ok(())
}
