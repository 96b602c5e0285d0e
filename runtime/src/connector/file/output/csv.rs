//! Records as rows of CSV.

use std::borrow::Cow;
use std::fmt;

use csv::ByteRecord;
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use crate::base::data::Data;
use crate::connector::json;

#[derive(Clone, Debug, Default)]
pub(super) struct CsvStyle {
    pub(super) null: String,
    /// Whether text is written as it is, even if a spreadsheet would run it.
    pub(super) is_raw: bool,
}

/// Rows that have the same fields, in the record's own order.
pub(super) struct CsvRows {
    pub(super) names: Vec<String>,
    /// Those of one row after another.
    cells: ByteRecord,
}

impl CsvStyle {
    /// Up to `most` rows at a time. By way of JSON, which tells text from numbers, and gives a nested
    /// value a form.
    pub(super) fn rows<T: Data>(
        &self,
        records: &[&T],
        most: usize,
    ) -> Result<Vec<CsvRows>, String> {
        let mut all = Vec::<CsvRows>::new();
        for record in records {
            let text = json::encode(*record)?;
            let fields = serde_json::Deserializer::from_str(&text).deserialize_map(self).ok();
            let fields = fields
                .filter(|fields| !fields.is_empty())
                .ok_or("a row must be a struct or a map, whose fields name the columns")?;
            let names = || fields.iter().map(|(name, _)| &**name);
            let has_room = |rows: &mut CsvRows| {
                rows.cells.len() < most * fields.len() && names().eq(&rows.names)
            };
            let mut rows = all.pop_if(has_room).unwrap_or_else(|| CsvRows {
                names: names().map(String::from).collect(),
                cells: ByteRecord::new(),
            });
            rows.cells.extend(fields.iter().map(|(_, cell)| cell.as_bytes()));
            all.push(rows);
        }
        Ok(all)
    }

    fn cell<'a>(&'a self, json: &'a RawValue) -> serde_json::Result<Cow<'a, str>> {
        const SIGNS: [char; 8] = ['=', '+', '-', '@', '＝', '＋', '－', '＠'];
        let text: Cow<'_, str> = match json.get() {
            "null" => return Ok(self.null.as_str().into()),
            other if !other.starts_with('"') => return Ok(other.into()),
            text if text.contains('\\') => serde_json::from_str::<String>(text)?.into(),
            text => text[1..text.len() - 1].into(),
        };
        let is_formula =
            || text.starts_with(['\t', '\r', '\n']) || text.trim_start().starts_with(SIGNS);
        // A decimal is text to serde.
        let is_number = || {
            text.strip_prefix('-').is_some_and(|rest| {
                !rest.is_empty() && rest.bytes().all(|it| it.is_ascii_digit() || it == b'.')
            })
        };
        Ok(if !self.is_raw && is_formula() && !is_number() {
            format!("'{text}").into()
        } else {
            text
        })
    }

    /// Writes `rows` in the columns of `header`, and before them the header itself if they are first.
    pub(super) fn write(
        &self,
        rows: &CsvRows,
        header: &[String],
        are_first: bool,
        into: &mut Vec<u8>,
    ) -> std::io::Result<()> {
        // Where the separator is another, a spreadsheet would begin a new cell inside an unquoted one.
        let has_other_separator = |cell: &[u8]| memchr::memchr3(b';', b'\t', b'|', cell).is_some();
        let is_exposed = !self.is_raw
            && (has_other_separator(rows.cells.as_slice())
                || header.iter().any(|name| has_other_separator(name.as_bytes())));
        let quoting =
            if is_exposed { csv::QuoteStyle::NonNumeric } else { csv::QuoteStyle::Necessary };
        let mut writer = csv::WriterBuilder::new().quote_style(quoting).from_writer(into);
        if are_first {
            writer.write_record(header)?;
        }
        let place = |(index, name): (usize, &String)| match rows.names.get(index) == Some(name) {
            true => Some(index),
            false => rows.names.iter().position(|it| it == name),
        };
        let (places, mut row) =
            (Vec::from_iter(header.iter().enumerate().map(place)), ByteRecord::new());
        for first in (0..rows.cells.len()).step_by(rows.names.len()) {
            let cell = |place: &Option<usize>| {
                place.map_or(self.null.as_bytes(), |place| &rows.cells[first + place])
            };
            row.clear();
            row.extend(places.iter().map(cell));
            writer.write_byte_record(&row)?;
        }
        writer.flush()
    }
}

/// It gives each field's name and cell.
impl<'de> Visitor<'de> for &'de CsvStyle {
    type Value = Vec<(Cow<'de, str>, Cow<'de, str>)>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a map")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<Self::Value, A::Error> {
        let mut cells = Vec::with_capacity(16);
        let cell = |json| self.cell(json).map_err(<A::Error as serde::de::Error>::custom);
        while let Some((name, value)) = fields.next_entry()? {
            cells.push((cell(name)?, cell(value)?));
        }
        Ok(cells)
    }
}
