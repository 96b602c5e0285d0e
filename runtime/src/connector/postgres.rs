//! A sink into a PostgreSQL table.
//!
//! A batch waits in the task's state until it may be seen. Then one statement moves the task's row
//! in `standfast_progress` and writes the records, so both happen or neither. Being one statement,
//! it holds no lock while it waits for us: a frozen primary cannot block its successor.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use serde_json::value::RawValue;
use standfast_replication::Fence;
use tokio_postgres::config::SslMode;
use tokio_postgres::{Client, NoTls};
use tokio_postgres_rustls::MakeRustlsConnect;
use tokio_rustls::rustls::{ClientConfig, RootCertStore};

use super::{blocking, json};
use crate::base::config::Tls;
use crate::base::data::Data;
use crate::base::error::{Error, ErrorKind, Result, fail};
use crate::base::failure::Failure;
use crate::base::tls;
use crate::dataflow::endpoint::{BatchId, Records, Recovery, Sink};

const PROGRESS_COLUMNS: &str = "target text, sink text, job text, task bigint, generation bigint NOT NULL, \
     epoch bigint NOT NULL, batch text COLLATE \"C\" NOT NULL, PRIMARY KEY (target, sink, job, task)";
const OURS: &str = "target = $1 AND sink = $2 AND job = $3";

/// Writes records as rows of a table, exactly once, on a server with default settings.
///
/// A record must be a struct or a map. Each field goes to the column of its name, converted as
/// PostgreSQL converts JSON, and other columns keep their defaults. The sink keeps its position in
/// the table `standfast_progress`, which it creates beside yours. To choose their schema, end the
/// URL with `?options=-csearch_path%3Dbilling`.
///
/// ```
/// # #[derive(Clone, serde::Serialize, serde::Deserialize)]
/// # struct Balance { account: String, cents: i64 }
/// # fn save(balances: standfast::Stream<Balance>) -> standfast::Result<()> {
/// let sink = standfast::PostgresSink::new("postgres://app@localhost/bank", "balances")?
///     .create_table("account text PRIMARY KEY, cents bigint")
///     .upsert(["account"]);
/// balances.sink("database", sink);
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
#[must_use]
pub struct PostgresSink {
    server: tokio_postgres::Config,
    tls: Tls,
    table: String,
    definition: Option<String>,
    key: Vec<String>,
}

/// A record's fields, with their values as they were written.
type Fields<'a> = BTreeMap<String, &'a RawValue>;

/// A connection, and whose it is.
#[derive(Debug)]
pub struct Session {
    client: Client,
    sink: String,
    job: String,
    fence: (i64, i64),
    rows: Vec<String>,
}

fn quote(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

fn quoted<'a>(
    names: impl IntoIterator<Item = &'a String>,
    form: impl Fn(String) -> String,
) -> String {
    names.into_iter().map(|name| form(quote(name))).collect::<Vec<_>>().join(", ")
}

/// An error in the data, the schema or the login will not pass by itself.
fn judge(error: tokio_postgres::Error) -> Failure {
    const FOR_GOOD: [&str; 8] = ["0A", "21", "22", "23", "28", "3D", "3F", "42"];
    match error.as_db_error() {
        Some(refusal) if FOR_GOOD.iter().any(|it| refusal.code().code().starts_with(it)) => {
            Failure::fatal(refusal)
        }
        _ => error.into(),
    }
}

impl PostgresSink {
    /// A sink into `table`, whose name is taken as it is, on the server at a `postgres://` URL.
    /// With `sslmode=require` in the URL it uses TLS, and always checks the server's certificate.
    pub fn new(url: &str, table: &str) -> Result<Self> {
        let url = url.replace("sslmode=verify-full", "sslmode=require");
        let mut server: tokio_postgres::Config = url.parse().map_err(|error| {
            Error::new(ErrorKind::Config, Failure::from(error)).within("the PostgreSQL URL")
        })?;
        if table.is_empty() || table.len() > 63 || table.contains('\0') {
            fail!(Config, "a table's name must have 1 to 63 bytes");
        }
        // Otherwise a server that vanishes is waited for, for hours.
        let patience = Duration::from_secs(10);
        server.connect_timeout(server.get_connect_timeout().copied().unwrap_or(patience));
        server.tcp_user_timeout(server.get_tcp_user_timeout().copied().unwrap_or(3 * patience));
        server.keepalives_idle(server.get_keepalives_idle().min(patience));
        Ok(Self {
            server,
            tls: Tls::default(),
            table: table.to_owned(),
            definition: None,
            key: Vec::new(),
        })
    }

    /// Creates the table if it is absent. `columns` is SQL, as it stands between the brackets of
    /// `CREATE TABLE`.
    pub fn create_table(self, columns: &str) -> Self {
        Self { definition: Some(columns.to_owned()), ..self }
    }

    /// Replaces the row that has the same values in these columns, which need a unique index.
    ///
    /// A record in which one of them is null or absent is a row of its own. So give every record
    /// its key if the index has `NULLS NOT DISTINCT`, or a column of it has a constant default: the
    /// server refuses two rows of one batch that only it knows to be the same.
    pub fn upsert(self, key: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { key: key.into_iter().map(Into::into).collect(), ..self }
    }

    /// Requires TLS, with these certificates in place of the system's.
    pub fn tls(mut self, tls: Tls) -> Self {
        self.server.ssl_mode(SslMode::Require);
        Self { tls, ..self }
    }

    fn tls_config(&self) -> Result<ClientConfig> {
        let system = || {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
            Ok(roots)
        };
        let roots = self.tls.ca.as_deref().map_or_else(system, tls::roots)?;
        let config = ClientConfig::builder_with_provider(tls::provider())
            .with_safe_default_protocol_versions();
        let config =
            config.map_err(|it| Error::new(ErrorKind::Config, it))?.with_root_certificates(roots);
        match (&self.tls.certificate, &self.tls.key) {
            (Some(chain), Some(key)) => config
                .with_client_auth_cert(tls::certificates(chain)?, tls::key(key)?)
                .map_err(tls::bad(key)),
            _ => Ok(config.with_no_client_auth()),
        }
    }

    async fn connect(&self) -> Result<Client, Failure> {
        // The connection ends when its client is dropped, and its errors reach the client.
        if self.server.get_ssl_mode() == SslMode::Require {
            let tls = MakeRustlsConnect::new(self.tls_config().map_err(Failure::fatal)?);
            let (client, connection) = self.server.connect(tls).await.map_err(judge)?;
            tokio::spawn(connection);
            return Ok(client);
        }
        let (client, connection) = self.server.connect(NoTls).await.map_err(judge)?;
        tokio::spawn(connection);
        Ok(client)
    }

    async fn recover(&self, recovery: &Recovery) -> Result<Session, Failure> {
        let client = self.connect().await?;
        let definition = self.definition.as_deref().filter(|_| !recovery.expects_output());
        ensure(&client, &self.table, definition).await?;
        if !self.key.is_empty() {
            // A missing index should show now, and not with the first row.
            let (table, key) = (quote(&self.table), quoted(&self.key, |name| name));
            let trial = format!(
                "EXPLAIN INSERT INTO {table} DEFAULT VALUES ON CONFLICT ({key}) DO NOTHING"
            );
            client.query(&trial, &[]).await.map_err(judge)?;
        }
        ensure(&client, "standfast_progress", Some(PROGRESS_COLUMNS)).await?;
        let Fence { generation, epoch } = recovery.fence;
        let session = Session {
            client,
            sink: recovery.name().to_owned(),
            job: format!("{:016x}", recovery.job()),
            fence: (generation.0 as i64, epoch.0 as i64),
            rows: Vec::new(),
        };
        self.check_history(&session, recovery).await?;
        let Session { client, sink, job, fence: (generation, epoch), .. } = &session;
        let fence = "INSERT INTO standfast_progress AS p VALUES ($1, $2, $3, $4, $5, $6, '') \
             ON CONFLICT (target, sink, job, task) DO UPDATE SET generation = $5, epoch = $6 \
             WHERE (p.generation, p.epoch) <= ($5, $6)";
        for task in recovery.tasks() {
            let moved = client
                .execute(fence, &[&self.table, sink, job, &(task as i64), generation, epoch])
                .await;
            if moved.map_err(judge)? == 0 {
                return Err(superseded());
            }
        }
        Ok(session)
    }

    async fn check_history(&self, session: &Session, recovery: &Recovery) -> Result<(), Failure> {
        let Session { client, sink, job, .. } = session;
        let any = format!("SELECT EXISTS (SELECT FROM {})", quote(&self.table));
        let has_rows: bool = client.query_one(&any, &[]).await.map_err(judge)?.try_get(0)?;
        if !has_rows {
            let forget = "DELETE FROM standfast_progress WHERE target = $1 AND sink = $2 AND job <> $3 AND batch <> ''";
            client.execute(forget, &[&self.table, sink, job]).await.map_err(judge)?;
        }
        let all = "SELECT job, batch FROM standfast_progress WHERE target = $1 AND sink = $2";
        let mut knows_us = false;
        for row in client.query(all, &[&self.table, sink]).await.map_err(judge)? {
            let is_ours = row.try_get::<_, &str>(0)? == job;
            knows_us |= is_ours;
            // Upserts of another run are replaced, not repeated.
            if let Ok(last) = row.try_get::<_, &str>(1)?.parse()
                && (is_ours || self.key.is_empty())
            {
                recovery.check_last(last)?;
            }
        }
        if recovery.expects_output() && !knows_us {
            return Err(Failure::fatal(
                "the store says that earlier output was written, but not to this table; name the \
                 same one, or use a new store, or set `output.accept_rollback`",
            ));
        }
        Ok(())
    }

    /// The statement that commits `rows`, and its last parameter. Rows that have the same fields
    /// are written together, so that a column which a row leaves out is left alone.
    fn statement(&self, rows: &[String]) -> Result<(String, String), Failure> {
        // One statement may change a row only once, so the upserts of a key are made one.
        let (mut merged, mut places) = (Vec::<Fields<'_>>::new(), BTreeMap::new());
        for row in rows {
            let fields: Fields<'_> = serde_json::from_str(row).map_err(Failure::fatal)?;
            // A null equals no other, and a default such as a serial number differs for each row.
            let value =
                |name| fields.get(name).map(|&value| value.get()).filter(|&it| it != "null");
            let place = match self.key.iter().map(value).collect::<Option<Vec<_>>>() {
                Some(key) if !key.is_empty() => *places.entry(key).or_insert(merged.len()),
                _ => merged.len(),
            };
            match merged.get_mut(place) {
                Some(earlier) => earlier.extend(fields),
                None => merged.push(fields),
            }
        }
        let mut groups = BTreeMap::<Vec<_>, Vec<_>>::new();
        merged.iter().for_each(|row| groups.entry(row.keys().collect()).or_default().push(row));

        let table = quote(&self.table);
        let mut statement = format!(
            "WITH standfast_moved AS (UPDATE standfast_progress SET batch = $7 WHERE {OURS} AND task = $4 \
             AND (generation, epoch) = ($5, $6) AND batch < $7 RETURNING 1)"
        );
        for (index, columns) in groups.keys().enumerate() {
            let names = quoted(columns.iter().copied(), |name| name);
            statement += &format!(
                ", standfast_{index} AS (INSERT INTO {table} ({names}) SELECT {names} \
                 FROM json_populate_recordset(NULL::{table}, $8::text::json -> {index}) \
                 WHERE EXISTS (SELECT FROM standfast_moved)"
            );
            if !self.key.is_empty() {
                let changes =
                    quoted(columns.iter().copied(), |name| format!("{name} = EXCLUDED.{name}"));
                statement += &format!(
                    " ON CONFLICT ({}) DO UPDATE SET {changes}",
                    quoted(&self.key, |name| name)
                );
            }
            statement.push(')');
        }
        let groups = serde_json::to_string(&Vec::from_iter(groups.values()))?;
        Ok((statement + " SELECT FROM standfast_moved", groups))
    }

    async fn publish(
        &self,
        session: &Session,
        batch: BatchId,
        rows: &[String],
    ) -> Result<(), Failure> {
        let Session { client, sink, job, fence: (generation, epoch), .. } = session;
        let (task, id, this, rows) =
            (batch.task() as i64, batch.to_string(), self.clone(), rows.to_vec());
        let (statement, groups) = blocking(move || this.statement(&rows)).await?;
        let parameters: [&(dyn tokio_postgres::types::ToSql + Sync); 8] =
            [&self.table, sink, job, &task, generation, epoch, &id, &groups];
        let refused = |failure: Failure| match failure.is_fatal() {
            true => failure.context(
                "it refuses rows that the job has stored, and must be changed to take them",
            ),
            false => failure,
        };
        if client
            .query_opt(&statement, &parameters)
            .await
            .map_err(judge)
            .map_err(refused)?
            .is_some()
        {
            return Ok(());
        }
        let done = format!(
            "SELECT FROM standfast_progress WHERE {OURS} AND task = $4 AND (generation, epoch) = ($5, $6) AND batch >= $7"
        );
        client
            .query_opt(&done, &parameters[..7])
            .await
            .map_err(judge)?
            .map(drop)
            .ok_or_else(superseded)
    }

    fn name_table(&self) -> impl Fn(Failure) -> Failure {
        |failure| failure.context(format_args!("table {}", quote(&self.table)))
    }
}

fn superseded() -> Failure {
    Failure::fatal(
        "a later primary has taken over its row in `standfast_progress`; if the store is an old \
         copy, use the latest, or delete the job's rows there",
    )
}

/// Creates a table only if it is absent, so that using one takes no right to create.
async fn ensure(client: &Client, table: &str, definition: Option<&str>) -> Result<(), Failure> {
    let name = quote(table);
    let exists = async || {
        let found = client.query_one("SELECT to_regclass($1::text) IS NOT NULL", &[&name]).await;
        Ok::<bool, Failure>(found.map_err(judge)?.try_get(0)?)
    };
    if exists().await? {
        return Ok(());
    }
    let definition = definition.ok_or_else(|| Failure::fatal("it does not exist"))?;
    match client.execute(&format!("CREATE TABLE {name} ({definition})"), &[]).await {
        // Another task may have been quicker.
        Err(error) if !exists().await? => Err(judge(error)),
        _ => Ok(()),
    }
}

impl<T: Data> Sink<T> for PostgresSink {
    type Writer = Session;
    type Token = Vec<String>;

    async fn open(&self, recovery: &Recovery) -> Result<Session, Failure> {
        self.recover(recovery).await.map_err(self.name_table())
    }

    async fn write(&self, session: &mut Session, records: Records<T>) -> Result<(), Failure> {
        for record in records.iter() {
            let object = json::encode(record)?;
            if !object.starts_with("{\"") {
                return Err(Failure::fatal(
                    "a row must be a struct or a map, whose fields name the columns",
                ));
            }
            session.rows.push(object);
            tokio::task::consume_budget().await;
        }
        Ok(())
    }

    async fn prepare(&self, session: &mut Session, _: BatchId) -> Result<Vec<String>, Failure> {
        Ok(std::mem::take(&mut session.rows))
    }

    async fn commit(
        &self,
        session: &mut Session,
        batch: BatchId,
        rows: &Vec<String>,
    ) -> Result<(), Failure> {
        self.publish(session, batch, rows).await.map_err(self.name_table())
    }

    fn gather(&self) -> Duration {
        Duration::from_millis(5)
    }
}

impl fmt::Debug for PostgresSink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PostgresSink").field("table", &self.table).finish_non_exhaustive()
    }
}
