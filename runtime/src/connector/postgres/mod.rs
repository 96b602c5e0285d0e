//! A sink into a PostgreSQL table.
//!
//! A batch waits in the task's state until it may be seen. Then one statement moves the task's row
//! in `standfast_progress` and writes the records, so both happen or neither. Being one statement,
//! it holds no lock while it waits for us: a frozen primary cannot block its successor.

mod connecting;
mod publishing;
mod session;
mod statement;
mod updates;

use std::fmt;
use std::time::Duration;

use tokio_postgres::config::SslMode;

use self::session::{Session, judge};
use self::statement::{HasField, Target, quote, quoted};
pub use self::updates::PostgresUpdates;
use super::{blocking, json, without};
use crate::base::config::{Tls, read_password};
use crate::base::data::Data;
use crate::base::error::{Error, ErrorKind, Result, fail};
use crate::base::failure::Failure;
use crate::dataflow::endpoint::{BatchId, Guarantee, Records, Recovery, Sink};

const PROGRESS_COLUMNS: &str = "target text, sink text, job text, task bigint, generation bigint NOT NULL, \
     epoch bigint NOT NULL, batch text COLLATE \"C\" NOT NULL, PRIMARY KEY (target, sink, job, task)";

/// Writes records as rows of a table, exactly once, on a server with default settings.
///
/// A record must be a struct or a map. Each field goes to the column of its name, converted as
/// PostgreSQL converts JSON, and other columns keep their defaults. The sink keeps its position in
/// the table `standfast_progress`, which it creates beside yours. To choose their schema, end the
/// URL with `?options=-csearch_path%3Dbilling`.
///
/// A `Vec<u8>` goes into a `bytea` as it is. A row that the table will never take, for a value or
/// a constraint, is a poison record. It works behind pgbouncer in transaction mode.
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
    password_file: Option<std::path::PathBuf>,
    tls: Tls,
    table: String,
    definition: Option<String>,
    key: Vec<String>,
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
        let timeout = Duration::from_secs(10);
        server.connect_timeout(server.get_connect_timeout().copied().unwrap_or(timeout));
        server.tcp_user_timeout(server.get_tcp_user_timeout().copied().unwrap_or(3 * timeout));
        server.keepalives_idle(server.get_keepalives_idle().min(timeout));
        Ok(Self {
            server,
            password_file: None,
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
    /// Of two rows whose keys the server holds equal, the later wins. So a record in which one of
    /// the columns is null is a row of its own, unless the index has `NULLS NOT DISTINCT`.
    pub fn upsert(self, key: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { key: key.into_iter().map(Into::into).collect(), ..self }
    }

    /// Requires TLS, with these certificates in place of the system's.
    pub fn tls(mut self, tls: Tls) -> Self {
        self.server.ssl_mode(SslMode::Require);
        Self { tls, ..self }
    }

    /// Reads the password from this file, each time that it connects.
    pub fn password_file(self, path: impl Into<std::path::PathBuf>) -> Self {
        Self { password_file: Some(path.into()), ..self }
    }

    async fn recover(&self, recovery: &Recovery) -> Result<Session, Failure> {
        let mut server = self.server.clone();
        if let Some(path) = &self.password_file {
            server.password(read_password(path).map_err(Failure::fatal)?);
        }
        let client = connecting::connect(&server, &self.tls).await?;
        let session = Session::new(client, &self.table, recovery);
        let definition = self.definition.as_deref().filter(|_| !recovery.expects_output());
        session.ensure(&self.table, definition).await?;
        if !self.key.is_empty() {
            // A missing index should show now, and not with the first row.
            let (table, key) = (quote(&self.table), quoted(&self.key, |name| name));
            let trial = format!(
                "EXPLAIN INSERT INTO {table} DEFAULT VALUES ON CONFLICT ({key}) DO NOTHING"
            );
            session.query(&trial, &[]).await.map_err(judge)?;
        }
        session.ensure("standfast_progress", Some(PROGRESS_COLUMNS)).await?;
        session.check_history(recovery, !self.key.is_empty()).await?;
        for task in recovery.tasks() {
            session.fence(task).await?;
        }
        Ok(session)
    }

    async fn publish(
        &self,
        session: &Session,
        batch: BatchId,
        rows: &[String],
        has_field: Option<HasField>,
    ) -> Result<(), Failure> {
        let columns = session.columns().await?;
        let target =
            Target { table: self.table.clone(), key: self.key.clone(), has_field, columns };
        publishing::publish(session, target.into(), batch, rows.into()).await
    }

    fn name_table(&self) -> impl Fn(Failure) -> Failure {
        |failure| failure.context(format_args!("table {}", quote(&self.table)))
    }
}

impl<T: Data> Sink<T> for PostgresSink {
    type Writer = Session;
    type Token = Vec<String>;

    async fn open(&self, recovery: &Recovery) -> Result<Session, Failure> {
        self.recover(recovery).await.map_err(self.name_table())
    }

    async fn write(&self, session: &mut Session, records: Records<T>) -> Result<(), Failure> {
        let row = |record: &T| match json::encode(record)? {
            object if object.starts_with("{\"") => Ok(object),
            _ => Err("a row must be a struct or a map, whose fields name the columns".to_owned()),
        };
        session.rows.extend(blocking(move || json::encode_all(&records, row)).await?);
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
        self.publish(session, batch, rows, None).await.map_err(self.name_table())
    }

    fn withdraw(
        &self,
        rows: &Vec<String>,
        refused: &[usize],
    ) -> Option<(Vec<String>, Vec<String>)> {
        Some(without(rows, refused, String::clone))
    }

    fn gather(&self) -> Duration {
        Duration::from_millis(5)
    }

    fn guarantee(&self) -> Guarantee {
        Guarantee::ExactlyOnce
    }
}

impl fmt::Debug for PostgresSink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PostgresSink").field("table", &self.table).finish_non_exhaustive()
    }
}
