//! Columns that stand in the names of folders, as in `sales/shop=north/part-0.parquet`.

use std::path::Path;

use percent_encoding::percent_decode_str;

use super::header::plain;
use crate::connector::datum::Datum;

/// How Hive, Spark and pyarrow, and how DuckDB, spell a missing value.
const NULLS: [&str; 2] = ["__HIVE_DEFAULT_PARTITION__", "NULL"];

/// Each column's name, as the record spells it, and its value.
#[derive(Clone, Debug, Default)]
pub(super) struct Partitions(Vec<(String, Option<String>)>);

impl Partitions {
    /// Those above the file at `path` that are among `fields`. A record without named fields, such as
    /// a map, gets all in `name`, which is the end of that path.
    pub(super) fn of(path: &Path, name: &Path, fields: &[&str]) -> Self {
        let folders = if fields.is_empty() { name } else { path }.parent().into_iter().flatten();
        let mut all = Self::default();
        for (column, value) in folders.filter_map(|folder| folder.to_str()?.split_once('=')) {
            let [column, value] =
                [column, value].map(|it| percent_decode_str(it).decode_utf8_lossy());
            let field = fields.iter().copied().find(|field| plain(field) == plain(&column));
            if let Some(field) = field.or(fields.is_empty().then_some(&column)) {
                all.0.retain(|(outer, _)| outer != field);
                all.0.push((
                    field.to_owned(),
                    (!NULLS.contains(&&*value)).then(|| value.into_owned()),
                ));
            }
        }
        all
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Those for which the file has none of its own `columns`.
    pub(super) fn beside<'a>(&self, columns: impl Iterator<Item = &'a str> + Clone) -> Self {
        let is_missing = |(name, _): &&(String, _)| columns.clone().all(|it| it != name);
        Self(self.0.iter().filter(is_missing).cloned().collect())
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (&str, Option<&str>)> {
        self.0.iter().map(|(name, value)| (&**name, value.as_deref()))
    }

    pub(super) fn fields(&self) -> impl Iterator<Item = (Datum<'_>, Datum<'_>)> {
        self.iter()
            .map(|(name, value)| (Datum::text(name), value.map_or(Datum::Null, Datum::Untyped)))
    }
}
