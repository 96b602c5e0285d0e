//! Records as JSON, for the connectors that speak it.

use serde::Serialize;

use crate::base::codec;
use crate::base::data::Data;
use crate::base::failure::Failure;

pub(super) fn encode(record: &impl Serialize) -> Result<String, Failure> {
    codec::measure(record).map_err(Failure::fatal)?;
    serde_json::to_string(record)
        .map_err(|error| Failure::fatal(error).context("a record has no JSON form"))
}

pub(super) fn decode<T: Data>(text: &[u8]) -> Result<T, String> {
    let record = serde_json::from_slice(text).map_err(|error| {
        // Its own line number is nearly always 1, which would only mislead.
        let message = error.to_string();
        let cause = message.rsplit_once(" at line ").map_or(&*message, |(cause, _)| cause);
        format!("{cause} at column {}", error.column())
    })?;
    codec::measure(&record).map_err(|error| error.to_string())?;
    Ok(record)
}

/// The record in a message. If there is none, `batch` gets a poison record.
#[cfg(any(feature = "kafka", feature = "nats"))]
pub(super) fn decode_or_reject<T: Data>(
    payload: &[u8],
    place: std::fmt::Arguments<'_>,
    batch: &mut crate::dataflow::endpoint::Batch<T>,
) -> Option<T> {
    let shown = &payload[..payload.len().min(4096)];
    decode(payload)
        .map_err(|cause| batch.reject(place, &String::from_utf8_lossy(shown), cause))
        .ok()
}
