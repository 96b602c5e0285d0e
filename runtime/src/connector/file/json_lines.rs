//! Records from one JSON value a line.

use super::aside::Syntax;
use super::lines::{Passage, line_break, too_long};
use super::partitions::Partitions;
use crate::base::data::Data;
use crate::base::failure::Failure;
use crate::connector::datum::Datum;
use crate::connector::json;
use crate::dataflow::endpoint::Batch;

pub(super) struct JsonLines(pub(super) Partitions);

impl JsonLines {
    fn decode<T: Data>(&self, line: &[u8]) -> Result<T, String> {
        if self.0.is_empty() {
            return json::decode(line);
        }
        let value: serde_json::Value = json::decode(line)?;
        let (Some(own), Datum::Map(mut fields)) = (value.as_object(), Datum::from(&value)) else {
            return json::decode(line);
        };
        let missing = self.0.beside(own.keys().map(String::as_str));
        if missing.is_empty() {
            return json::decode(line);
        }
        fields.extend(missing.fields());
        T::deserialize(Datum::Map(fields)).map_err(|error| error.to_string())
    }
}

impl<T: Data> Syntax<T> for JsonLines {
    fn find_end(&self, bytes: &[u8]) -> Option<usize> {
        line_break(bytes)
    }

    fn parse(&self, passage: &Passage, batch: &mut Batch<T>) -> Result<(), Failure> {
        for (number, line) in passage.lines() {
            match line.ok_or_else(too_long).and_then(|line| self.decode(line)) {
                Ok(record) => batch.push(record),
                Err(cause) => {
                    let text = String::from_utf8_lossy(line.unwrap_or_default());
                    batch.reject(passage.place(number), &text, cause);
                }
            }
        }
        Ok(())
    }
}
