//! From rows, as JSON objects, to the SQL that writes them.

use std::collections::BTreeMap;
use std::fmt::Write;

use serde_json::Value;
use serde_json::value::RawValue;

/// With more sets of fields than this, rows are written by several statements.
const MOST_GROUPS: usize = 256;

/// What stands before a row that is to be deleted. That has only the fields of the key.
pub(super) const DELETE: &str = "delete ";

/// A record's fields, with their values as they were written.
pub(super) type Fields<'a> = BTreeMap<String, &'a RawValue>;

/// Whether the type of a row has a field for a column, though the row leaves it out.
pub(super) type HasField = fn(&Fields<'_>, &str) -> bool;

pub(super) struct Column {
    /// Its type, as SQL.
    pub(super) kind: String,
    /// Whether that is `bytea`, or an array of those.
    pub(super) is_binary: bool,
    /// Whether a new row must have a value for it.
    pub(super) is_required: bool,
    /// Whether the server numbers or computes it.
    pub(super) is_generated: bool,
}

pub(super) struct Target {
    pub(super) table: String,
    pub(super) key: Vec<String>,
    /// Only for updates, each of which is a whole row.
    pub(super) has_field: Option<HasField>,
    pub(super) columns: BTreeMap<String, Column>,
}

pub(super) fn quote(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

pub(super) fn quoted<'a>(
    names: impl IntoIterator<Item = &'a String>,
    form: impl Fn(String) -> String,
) -> String {
    names.into_iter().map(|name| form(quote(name))).collect::<Vec<_>>().join(", ")
}

impl Target {
    /// A statement that writes `rows` if `gate` gives a row, and then gives one itself. Each set of
    /// fields is written by itself, so that a column which a row leaves out can be told from a null, and is
    /// a parameter of its own, as the server would parse a shared one once for each.
    ///
    /// It fails if the rows cannot go in one statement.
    pub(super) fn statement(
        &self,
        gate: &str,
        rows: &[String],
        parameters: &mut Vec<String>,
    ) -> Result<String, String> {
        let merged = self.merge(rows)?;
        let mut groups = BTreeMap::<(bool, Vec<_>), Vec<_>>::new();
        for (is_delete, row) in &merged {
            groups.entry((*is_delete, row.keys().collect())).or_default().push(row);
        }
        if groups.len() > MOST_GROUPS {
            return Err("the rows have too many sets of fields".to_owned());
        }
        let (table, mut sql) = (quote(&self.table), format!("WITH standfast_gate AS ({gate})"));
        for ((is_delete, fields), rows) in &groups {
            let typed = fields.iter().map(|&name| match self.columns.get(name) {
                Some(column) => Ok(format!("{} {}", quote(name), column.kind)),
                None => Err(format!("column \"{name}\" of relation {table} does not exist")),
            });
            let typed = typed.collect::<Result<Vec<_>, _>>()?.join(", ");
            parameters.push(self.json(rows, fields).map_err(|error| error.to_string())?);
            let (number, names) = (parameters.len(), quoted(fields.iter().copied(), |name| name));
            let given = format!(
                "FROM json_to_recordset(${number}::json) AS standfast_rows ({typed}) \
                 WHERE EXISTS (SELECT FROM standfast_gate)"
            );
            if *is_delete {
                sql += &format!(
                    ", standfast_{number} AS (DELETE FROM {table} WHERE ({names}) IN (SELECT * {given}))"
                );
                continue;
            }
            sql +=
                &format!(", standfast_{number} AS (INSERT INTO {table} ({names}) SELECT * {given}");
            if !self.key.is_empty() {
                let changed = fields.iter().copied().chain(self.left_out(rows[0]));
                let changes = quoted(changed, |name| format!("{name} = EXCLUDED.{name}"));
                sql += &format!(
                    " ON CONFLICT ({}) DO UPDATE SET {changes}",
                    quoted(&self.key, |name| name)
                );
            }
            sql.push(')');
        }
        Ok(sql + " SELECT FROM standfast_gate")
    }

    /// The columns that go back to their defaults, because an update lacks them.
    fn left_out(&self, row: &Fields<'_>) -> Vec<&String> {
        let lacking =
            self.columns.iter().filter(|(name, it)| !it.is_generated && !row.contains_key(*name));
        lacking
            .map(|(name, _)| name)
            .filter(|name| self.has_field.is_some_and(|has| has(row, name)))
            .collect()
    }

    /// One statement may change a row only once, so the changes of a key are made one. Each comes
    /// with whether it is a delete. It fails if that could give another result than one after another.
    fn merge<'a>(&self, rows: &'a [String]) -> Result<Vec<(bool, Fields<'a>)>, String> {
        let (mut merged, mut places) = (Vec::<(bool, Fields<'_>)>::new(), BTreeMap::new());
        for row in rows {
            let (is_delete, row) =
                row.strip_prefix(DELETE).map_or((false, &**row), |key| (true, key));
            let fields: Fields<'_> = serde_json::from_str(row).map_err(|it| it.to_string())?;
            // A null equals no other, and a default such as a serial number differs for each row.
            let value =
                |name| fields.get(name).map(|&value| value.get()).filter(|&it| it != "null");
            let place = match self.key.iter().map(value).collect::<Option<Vec<_>>>() {
                Some(key) if !key.is_empty() => *places.entry(key).or_insert(merged.len()),
                _ => merged.len(),
            };
            let is_whole = |fields: &Fields<'_>| {
                self.columns.iter().all(|(name, it)| !it.is_required || fields.contains_key(name))
            };
            match merged.get_mut(place) {
                None => merged.push((is_delete, fields)),
                Some(earlier) if is_delete => *earlier = (true, fields),
                Some((true, _)) => return Err("a row is deleted and set again".to_owned()),
                Some((false, earlier)) if !is_whole(earlier) || !is_whole(&fields) => {
                    return Err("a row lacks a column that may not be null".to_owned());
                }
                Some((false, earlier)) if self.has_field.is_some() => *earlier = fields,
                Some((false, earlier)) => earlier.extend(fields),
            }
        }
        Ok(merged)
    }

    fn json(&self, rows: &[&Fields<'_>], fields: &[&String]) -> serde_json::Result<String> {
        let is_binary = |name: &String| self.columns.get(name).is_some_and(|it| it.is_binary);
        if !fields.iter().copied().any(is_binary) {
            return serde_json::to_string(rows);
        }
        let spell = |(name, &value): (&String, &&RawValue)| match is_binary(name) {
            true => {
                let is_list = self.columns[name].kind.ends_with("[]");
                serde_json::value::to_raw_value(&in_hex(
                    serde_json::from_str(value.get())?,
                    is_list,
                ))
            }
            false => Ok(value.to_owned()),
        };
        let row = |row: &&Fields<'_>| row.iter().map(|it| Ok((it.0.clone(), spell(it)?))).collect();
        let rows = rows.iter().map(row).collect::<serde_json::Result<Vec<BTreeMap<_, _>>>>()?;
        serde_json::to_string(&rows)
    }
}

/// JSON has bytes as a list of numbers, which the server would store as that text.
fn in_hex(value: Value, is_list: bool) -> Value {
    let Value::Array(items) = value else { return value };
    let bytes: Option<Vec<u8>> = items.iter().map(|item| item.as_u64()?.try_into().ok()).collect();
    match bytes.filter(|_| !is_list) {
        Some(bytes) => Value::String(bytes.iter().fold("\\x".to_owned(), |mut hex, byte| {
            let _ = write!(hex, "{byte:02x}");
            hex
        })),
        None => items.into_iter().map(|item| in_hex(item, false)).collect(),
    }
}
