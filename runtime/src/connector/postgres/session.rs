//! A connection, and a sink's rows in `standfast_progress`.

use std::collections::BTreeMap;

use tokio_postgres::types::{ToSql, Type};
use tokio_postgres::{Client, Error, Row};

use super::statement::{Column, quote};
use crate::base::failure::Failure;
use crate::dataflow::endpoint::{BatchId, Recovery};

/// Picks the task's row, if this primary still has it. See [`Session::parameters`].
pub(super) const OURS: &str = "target = $1 AND sink = $2 AND job = $3 AND task = $4::bigint \
     AND (generation, epoch) = ($5::bigint, $6::bigint)";

/// A connection, and whose it is.
#[derive(Debug)]
pub struct Session {
    client: Client,
    table: String,
    sink: String,
    job: String,
    fence: [u64; 2],
    pub(super) rows: Vec<String>,
}

/// The server's answer, if its code begins with one of `classes`.
pub(super) fn answer_of(error: &Error, classes: &[&str]) -> Option<String> {
    let answer = error.as_db_error()?;
    classes.iter().any(|class| answer.code().code().starts_with(class)).then(|| answer.to_string())
}

/// An error in the data, the schema or the login will not pass by itself.
pub(super) fn judge(error: Error) -> Failure {
    let for_good = answer_of(&error, &["0A", "21", "22", "23", "28", "3D", "3F", "42"]);
    for_good.map_or_else(|| error.into(), Failure::fatal)
}

fn superseded() -> Failure {
    Failure::fatal(
        "a later primary has taken over its row in `standfast_progress`; if the store is an old \
         copy, use the latest, or delete the job's rows there",
    )
}

impl Session {
    pub(super) fn new(client: Client, table: &str, recovery: &Recovery) -> Self {
        Self {
            client,
            table: table.to_owned(),
            sink: recovery.name().to_owned(),
            job: format!("{:016x}", recovery.job()),
            fence: [recovery.fence.generation.0, recovery.fence.epoch.0],
            rows: Vec::new(),
        }
    }

    /// Runs a statement that has no name, in one exchange. Behind a pool, the next exchange may
    /// reach another session of the server.
    pub(super) async fn query(&self, sql: &str, texts: &[String]) -> Result<Vec<Row>, Error> {
        let typed = texts.iter().map(|text| (text as &(dyn ToSql + Sync), Type::TEXT));
        self.client.query_typed(sql, &typed.collect::<Vec<_>>()).await
    }

    /// Runs statements that have no parameter and no result.
    pub(super) async fn execute(&self, sql: &str) -> Result<(), Failure> {
        self.client.batch_execute(sql).await.map_err(judge)
    }

    async fn finds(&self, sql: &str, texts: &[String]) -> Result<bool, Failure> {
        Ok(!self.query(sql, texts).await.map_err(judge)?.is_empty())
    }

    /// The values of `$1` to `$7`: the key of a task's row, this primary's fence, and `batch`.
    pub(super) fn parameters(&self, task: usize, batch: Option<BatchId>) -> Vec<String> {
        let names = [&self.table, &self.sink, &self.job].map(String::clone);
        let numbers = [task as u64, self.fence[0], self.fence[1]].map(|it| it.to_string());
        let batch = batch.map(|it| it.to_string()).unwrap_or_default();
        names.into_iter().chain(numbers).chain([batch]).collect()
    }

    /// Creates a table only if it is absent, so that using one takes no right to create.
    pub(super) async fn ensure(
        &self,
        table: &str,
        definition: Option<&str>,
    ) -> Result<(), Failure> {
        let name = [quote(table)];
        let exists = || self.finds("SELECT WHERE to_regclass($1) IS NOT NULL", &name);
        if exists().await? {
            return Ok(());
        }
        let definition = definition.ok_or_else(|| Failure::fatal("it does not exist"))?;
        match self.query(&format!("CREATE TABLE {} ({definition})", name[0]), &[]).await {
            // Another task may have been quicker.
            Err(error) if !exists().await? => Err(judge(error)),
            _ => Ok(()),
        }
    }

    /// They are read for each batch, so that the table may change while the job runs.
    pub(super) async fn columns(&self) -> Result<BTreeMap<String, Column>, Failure> {
        let sql = "SELECT attname::text, format_type(atttypid, atttypmod), \
             coalesce(item.typoutput, own.typoutput) = 'byteaout'::regproc, \
            attnotnull AND NOT atthasdef AND attidentity = '', \
            attidentity <> '' OR attgenerated <> '' OR pg_get_serial_sequence($1, attname) IS NOT NULL \
             FROM pg_attribute JOIN pg_type own ON own.oid = atttypid \
             LEFT JOIN pg_type item ON item.oid = own.typelem \
             WHERE attrelid = $1::regclass AND attnum > 0 AND NOT attisdropped";
        let rows = self.query(sql, &[quote(&self.table)]).await.map_err(judge)?;
        let column = |row: Row| {
            Ok((
                row.try_get(0)?,
                Column {
                    kind: row.try_get(1)?,
                    is_binary: row.try_get(2)?,
                    is_required: row.try_get(3)?,
                    is_generated: row.try_get(4)?,
                },
            ))
        };
        rows.into_iter().map(column).collect()
    }

    /// Shuts out the earlier primaries of `task`.
    pub(super) async fn fence(&self, task: usize) -> Result<(), Failure> {
        let sql = "INSERT INTO standfast_progress AS p \
             VALUES ($1, $2, $3, $4::bigint, $5::bigint, $6::bigint, $7) \
             ON CONFLICT (target, sink, job, task) \
             DO UPDATE SET generation = EXCLUDED.generation, epoch = EXCLUDED.epoch \
             WHERE (p.generation, p.epoch) <= (EXCLUDED.generation, EXCLUDED.epoch) RETURNING 1";
        self.finds(sql, &self.parameters(task, None)).await?.then_some(()).ok_or_else(superseded)
    }

    /// For a batch that did not move the task's row: succeeds if it was committed before.
    pub(super) async fn confirm(&self, batch: BatchId) -> Result<(), Failure> {
        let sql = format!("SELECT FROM standfast_progress WHERE {OURS} AND batch >= $7");
        let found = self.finds(&sql, &self.parameters(batch.task(), Some(batch))).await?;
        found.then_some(()).ok_or_else(superseded)
    }

    /// Refuses a table that does not go with the store.
    pub(super) async fn check_history(
        &self,
        recovery: &Recovery,
        upserts: bool,
    ) -> Result<(), Failure> {
        let names = &self.parameters(0, None)[..3];
        if !self.finds(&format!("SELECT FROM {} LIMIT 1", quote(&self.table)), &[]).await? {
            let forget = "DELETE FROM standfast_progress WHERE target = $1 AND sink = $2 AND job <> $3 AND batch <> ''";
            self.query(forget, names).await.map_err(judge)?;
        }
        let all = "SELECT job = $3, batch FROM standfast_progress WHERE target = $1 AND sink = $2";
        let (mut knows_us, mut ours) = (false, BTreeMap::new());
        for row in self.query(all, names).await.map_err(judge)? {
            let is_ours: bool = row.try_get(0)?;
            knows_us |= is_ours;
            // Upserts of another run are replaced, not repeated.
            if let Ok(last) = row.try_get::<_, &str>(1)?.parse::<BatchId>()
                && (is_ours || !upserts)
            {
                recovery.check_last(last)?;
                ours.extend(is_ours.then_some((last.task(), (last, true))));
            }
        }
        if recovery.expects_output() && !knows_us {
            return Err(Failure::fatal(
                "the store says that earlier output was written, but not to this table; name the \
                 same one, or use a new store, or set `output.accept_rollback`",
            ));
        }
        let mut tasks = recovery.tasks().into_iter();
        tasks.try_for_each(|task| recovery.check_not_behind(task, ours.get(&task).copied()))
    }
}
