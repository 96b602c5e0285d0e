//! Updates as upserts and deletes.

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::value::RawValue;

use super::PostgresSink;
use super::session::Session;
use super::statement::{DELETE, Fields};
use crate::base::data::Data;
use crate::base::failure::Failure;
use crate::connector::fields::field_names;
use crate::connector::{blocking, json};
use crate::dataflow::endpoint::{BatchId, Guarantee, Records, Recovery, Sink};
use crate::dataflow::update::Update;

/// Keeps a table equal to the rows that [`Update`]s make. See [`PostgresSink::updates`].
#[derive(Clone, Debug)]
#[must_use]
pub struct PostgresUpdates(PostgresSink);

impl PostgresSink {
    /// A sink for [`Stream::apply`](crate::Stream::apply), which upserts and deletes rows.
    ///
    /// An update's key fills the columns `key`, which need a unique index: a struct by name, a tuple
    /// in order. Its value, a struct or a map, fills the others. A field that a value leaves out, as with
    /// `skip_serializing_if`, goes back to its column's default. Columns for which a struct has no field
    /// are left alone. A map stands for the whole row, but for columns that the server numbers or computes.
    ///
    /// ```
    /// # #[derive(Clone, serde::Serialize, serde::Deserialize)]
    /// # struct Bid { price: i64 }
    /// # fn save(bids: standfast::Keyed<i64, Bid>) -> standfast::Result<()> {
    /// let sink = standfast::PostgresSink::new("postgres://app@localhost/shop", "best_bids")?
    ///     .create_table("auction bigint, rank int, price bigint, PRIMARY KEY (auction, rank)")
    ///     .updates(["auction", "rank"]);
    /// bids.top("best", 3, |bid| bid.price).apply("database", sink);
    /// # Ok(())
    /// # }
    /// ```
    pub fn updates(self, key: impl IntoIterator<Item = impl Into<String>>) -> PostgresUpdates {
        PostgresUpdates(self.upsert(key))
    }
}

fn row<K: Data, V: Data>(columns: &[String], update: &Update<K, V>) -> Result<String, String> {
    type Fields<'a> = BTreeMap<String, &'a RawValue>;
    let (key, value) =
        (json::encode(&update.key)?, update.value.as_ref().map(json::encode).transpose()?);
    let parts = match (serde_json::from_str::<Fields<'_>>(&key), columns) {
        (Ok(named), _) if named.len() == columns.len() => {
            columns.iter().filter_map(|it| named.get(it).copied()).collect()
        }
        (_, [_]) if !key.starts_with('{') => {
            Vec::from_iter(serde_json::from_str::<&RawValue>(&key))
        }
        _ => serde_json::from_str(&key).unwrap_or_default(),
    };
    // A null equals no other, so its row could never be replaced.
    if parts.len() != columns.len() || parts.iter().any(|part| part.get() == "null") {
        return Err(format!(
            "its key must have a value for each of the columns {}, and no other",
            columns.join(", ")
        ));
    }
    let fields = value.as_deref().map(serde_json::from_str::<Fields<'_>>).transpose();
    let fields =
        fields.map_err(|_| "a row must be a struct or a map, whose fields name the columns")?;
    let mut fields = fields.unwrap_or_default();
    fields.extend(columns.iter().cloned().zip(parts));
    let row = serde_json::to_string(&fields).map_err(|error| error.to_string())?;
    Ok(if value.is_some() { row } else { format!("{DELETE}{row}") })
}

impl<K: Data, V: Data> Sink<Update<K, V>> for PostgresUpdates {
    type Writer = Session;
    type Token = Vec<String>;

    async fn open(&self, recovery: &Recovery) -> Result<Session, Failure> {
        if self.0.key.is_empty() {
            return Err(Failure::fatal("`updates` needs the columns of the key"));
        }
        Sink::<V>::open(&self.0, recovery).await
    }

    async fn write(
        &self,
        session: &mut Session,
        updates: Records<Update<K, V>>,
    ) -> Result<(), Failure> {
        let key = self.0.key.clone();
        session
            .rows
            .extend(blocking(move || json::encode_all(&updates, |it| row(&key, it))).await?);
        Ok(())
    }

    async fn prepare(&self, session: &mut Session, batch: BatchId) -> Result<Vec<String>, Failure> {
        Sink::<V>::prepare(&self.0, session, batch).await
    }

    async fn commit(
        &self,
        session: &mut Session,
        batch: BatchId,
        rows: &Vec<String>,
    ) -> Result<(), Failure> {
        self.0
            .publish(session, batch, rows, Some(has_field::<V>))
            .await
            .map_err(self.0.name_table())
    }

    fn withdraw(
        &self,
        rows: &Vec<String>,
        refused: &[usize],
    ) -> Option<(Vec<String>, Vec<String>)> {
        Sink::<V>::withdraw(&self.0, rows, refused)
    }

    fn gather(&self) -> Duration {
        Sink::<V>::gather(&self.0)
    }

    fn guarantee(&self) -> Guarantee {
        Guarantee::ExactlyOnce
    }
}

fn has_field<V: Data>(row: &Fields<'_>, column: &str) -> bool {
    let names = field_names::<V>();
    if !names.is_empty() {
        return names.contains(&column);
    }
    // A map, or a struct with `flatten`, names no fields. It has one if a value there changes what is read.
    let read = |row: &serde_json::Value| {
        V::deserialize(row).map(|value| json::encode(&value)).map_err(|error| error.to_string())
    };
    [serde_json::json!({}), serde_json::json!(row)].into_iter().any(|mut row| {
        let without = read(&row);
        row[column] = serde_json::json!([{}]);
        read(&row) != without
    })
}
