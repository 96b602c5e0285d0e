//! Records as rows of CSV.

use csv::ByteRecord;

use super::cells::Cells;
use crate::base::data::Data;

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
    /// Up to `most` rows at a time.
    pub(super) fn rows<T: Data>(
        &self,
        records: &[&T],
        most: usize,
    ) -> Result<Vec<CsvRows>, String> {
        let (mut all, mut row) = (Vec::<CsvRows>::new(), Cells::new(&self.null, self.is_raw));
        for record in records {
            let (names, cells) = row.of(*record)?;
            let has_room = |rows: &mut CsvRows| {
                rows.cells.len() < most * names.len()
                    && names.iter().eq(rows.names.iter().map(String::as_bytes))
            };
            let mut rows = all.pop_if(has_room).unwrap_or_else(|| CsvRows {
                names: names.iter().map(|name| String::from_utf8_lossy(name).into()).collect(),
                cells: ByteRecord::new(),
            });
            rows.cells.extend(cells);
            all.push(rows);
        }
        Ok(all)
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
