//! Committing a batch: in one statement, or if the server will not have that, piece by piece.

use std::ops::Range;
use std::sync::Arc;

use super::session::{OURS, Session, answer_of, judge};
use super::statement::Target;
use crate::base::failure::Failure;
use crate::connector::blocking;
use crate::dataflow::endpoint::BatchId;

/// The errors that rows can cause: one key twice, a bad value, a constraint, a view's check, a
/// limit such as that of an index entry, what a trigger raises, and the syntax of a `tsvector`.
const OF_ROWS: [&str; 7] = ["21", "22", "23", "44", "54", "P0", "42601"];

/// Why some rows cannot be written together.
struct Obstacle {
    cause: String,
    /// Whether they refer to a row that is not there, which may be a later one of the batch.
    is_foreign_key: bool,
}

impl Obstacle {
    fn of(error: &tokio_postgres::Error) -> Option<Self> {
        let answer = error.as_db_error()?;
        // Row-level security has the code of any other missing right.
        let is_policy = answer.routine() == Some("ExecWithCheckOptions");
        let cause = answer_of(error, if is_policy { &[""] } else { &OF_ROWS })?;
        Some(Self { cause, is_foreign_key: answer.code().code() == "23503" })
    }
}

/// The timeout bounds how long a frozen primary can block its successor.
const BEGIN: &str =
    "BEGIN; SET LOCAL idle_in_transaction_session_timeout = '10s'; SET CONSTRAINTS ALL IMMEDIATE";

struct Publishing<'a> {
    session: &'a Session,
    target: Arc<Target>,
    rows: Arc<[String]>,
}

pub(super) async fn publish(
    session: &Session,
    target: Arc<Target>,
    batch: BatchId,
    rows: Arc<[String]>,
) -> Result<(), Failure> {
    let advance =
        format!("UPDATE standfast_progress SET batch = $7 WHERE {OURS} AND batch < $7 RETURNING 1");
    let parameters = session.parameters(batch.task(), Some(batch));
    let (all, publishing) = (0..rows.len(), Publishing { session, target, rows });
    match publishing.write(all, advance.clone(), parameters.clone()).await? {
        Ok(true) => return Ok(()),
        Ok(false) => return session.confirm(batch).await,
        Err(_) => session.execute(BEGIN).await?,
    }
    if session.query(&advance, &parameters).await.map_err(judge)?.is_empty() {
        session.execute("ROLLBACK").await?;
        return session.confirm(batch).await;
    }
    let refused = publishing.write_in_pieces().await?;
    session.execute(if refused.is_empty() { "COMMIT" } else { "ROLLBACK" }).await?;
    if refused.is_empty() { Ok(()) } else { Err(Failure::refused(refused)) }
}

impl Publishing<'_> {
    /// Returns whether `gate` let the rows through, or why they cannot go together.
    async fn write(
        &self,
        range: Range<usize>,
        gate: String,
        mut parameters: Vec<String>,
    ) -> Result<Result<bool, Obstacle>, Failure> {
        let (target, rows) = (self.target.clone(), self.rows.clone());
        let made = move || Ok((target.statement(&gate, &rows[range], &mut parameters), parameters));
        let (sql, parameters) = match blocking(made).await? {
            (Ok(sql), parameters) => (sql, parameters),
            (Err(cause), _) => return Ok(Err(Obstacle { cause, is_foreign_key: false })),
        };
        match self.session.query(&sql, &parameters).await {
            Ok(rows) => Ok(Ok(!rows.is_empty())),
            Err(error) => Obstacle::of(&error).map(Err).ok_or_else(|| judge(error)),
        }
    }

    /// Writes the rows in order, halving each piece that fails. Returns those that fail alone.
    async fn write_in_pieces(&self) -> Result<Vec<(usize, String)>, Failure> {
        let (mut refused, mut pieces) = (Vec::new(), Vec::new());
        pieces.push(0..self.rows.len());
        self.session.execute("SAVEPOINT piece").await?;
        while let Some(piece) = pieces.pop() {
            let Err(obstacle) = self.write(piece.clone(), "SELECT".to_owned(), Vec::new()).await?
            else {
                self.session.execute("RELEASE piece; SAVEPOINT piece").await?;
                continue;
            };
            self.session.execute("ROLLBACK TO piece").await?;
            let middle = piece.start.midpoint(piece.end);
            match piece.len() {
                0 => return Err(Failure::fatal(obstacle.cause)),
                1 => refused.push((piece.start, obstacle)),
                _ => pieces.extend([middle..piece.end, piece.start..middle]),
            }
        }
        // Without the other bad rows, the batch may go in whole.
        if refused.iter().any(|(_, obstacle)| !obstacle.is_foreign_key) {
            refused.retain(|(_, obstacle)| !obstacle.is_foreign_key);
        }
        Ok(refused.into_iter().map(|(index, obstacle)| (index, obstacle.cause)).collect())
    }
}
