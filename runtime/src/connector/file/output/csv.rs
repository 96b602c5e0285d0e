//! Records as rows of CSV.

use std::fmt;

use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use crate::base::data::Data;
use crate::connector::json;

#[derive(Clone, Debug, Default)]
pub(super) struct CsvStyle {
    pub(super) null: String,
    pub(super) guards_formulas: bool,
}

/// Each field's name and cell, in the record's own order.
pub(super) type Cells = Vec<(String, String)>;

impl CsvStyle {
    /// By way of JSON, which tells text from numbers, and gives a nested value a form.
    pub(super) fn cells<T: Data>(&self, record: &T) -> Result<Cells, String> {
        let text = json::encode(record)?;
        let cells = serde_json::Deserializer::from_str(&text).deserialize_map(self).ok();
        let cells = cells.filter(|cells| !cells.is_empty());
        cells.ok_or_else(|| {
            "a row must be a struct or a map, whose fields name the columns".to_owned()
        })
    }

    fn text(&self, text: String) -> String {
        const SIGNS: [char; 8] = ['=', '+', '-', '@', '＝', '＋', '－', '＠'];
        let is_formula =
            text.starts_with(['\t', '\r', '\n']) || text.trim_start().starts_with(SIGNS);
        if is_formula && self.guards_formulas { format!("'{text}") } else { text }
    }

    pub(super) fn write<'a>(
        &self,
        cells: impl IntoIterator<Item = &'a String>,
        into: &mut Vec<u8>,
    ) -> std::io::Result<()> {
        // Where the separator is another, a spreadsheet would begin a new cell inside an unquoted one.
        let quoting = if self.guards_formulas {
            csv::QuoteStyle::NonNumeric
        } else {
            csv::QuoteStyle::Necessary
        };
        let mut writer =
            csv::WriterBuilder::new().quote_style(quoting).buffer_capacity(256).from_writer(into);
        writer.write_record(cells)?;
        writer.flush()
    }
}

impl<'de> Visitor<'de> for &CsvStyle {
    type Value = Cells;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a map")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<Cells, A::Error> {
        let mut cells = Cells::new();
        while let Some((name, value)) = fields.next_entry::<String, &RawValue>()? {
            let cell = match value.get() {
                "null" => self.null.clone(),
                text if text.starts_with('"') => {
                    self.text(serde_json::from_str(text).map_err(serde::de::Error::custom)?)
                }
                other => other.to_owned(),
            };
            cells.push((self.text(name), cell));
        }
        Ok(cells)
    }
}
