//! Records as JSON, for the connectors that speak it.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::value::RawValue;

use crate::base::codec;
use crate::base::data::{Data, without_zero_fraction};
use crate::base::failure::Failure;
use crate::dataflow::endpoint::Records;

pub(super) fn encode(record: &impl Serialize) -> Result<String, String> {
    let mut text = Vec::with_capacity(256);
    encode_into(&mut text, record)?;
    String::from_utf8(text).map_err(|error| error.to_string())
}

pub(super) fn encode_into(text: &mut Vec<u8>, record: &impl Serialize) -> Result<(), String> {
    codec::measure(record).map_err(|error| error.to_string())?;
    let start = text.len();
    serde_json::to_writer(&mut *text, record).map_err(formless)?;
    match check_finite(record) {
        Err(cause) if memchr::memmem::find(&text[start..], b"null").is_some() => Err(cause),
        _ => Ok(()),
    }
}

pub(super) fn formless(error: serde_json::Error) -> String {
    format!("it has no JSON form: {error}")
}

/// For a record whose JSON has a null.
pub(super) fn check_finite(record: &impl Serialize) -> Result<(), String> {
    match codec::is_finite(record) {
        true => Ok(()),
        false => Err("it holds NaN or an infinity, which JSON would turn into null".to_owned()),
    }
}

/// Each record in the form that `encode` gives it, or the refusal of all that have none.
pub(super) fn encode_all<T: Data, U>(
    records: &Records<T>,
    encode: impl Fn(&T) -> Result<U, String>,
) -> Result<Vec<U>, Failure> {
    let (mut encoded, mut refused) = (Vec::new(), Vec::new());
    for (index, record) in records.iter().enumerate() {
        match encode(record) {
            Ok(one) => encoded.push(one),
            Err(cause) => refused.push((index, cause)),
        }
    }
    if refused.is_empty() { Ok(encoded) } else { Err(Failure::refused(refused)) }
}

pub(super) fn decode<T: Data>(text: &[u8]) -> Result<T, String> {
    // One check of the encoding spares one for each string.
    let read =
        str::from_utf8(text).map_or_else(|_| serde_json::from_slice(text), serde_json::from_str);
    let record = read.or_else(|error| {
        let again = with_whole_numbers(text).and_then(|text| serde_json::from_str(&text).ok());
        again.ok_or_else(|| explain(&error, text))
    })?;
    codec::measure(&record).map_err(|error| error.to_string())?;
    Ok(record)
}

fn explain(error: &serde_json::Error, text: &[u8]) -> String {
    // Its own line number is nearly always 1, which would only mislead.
    let message = error.to_string();
    let cause = message.rsplit_once(" at line ").map_or(&*message, |(cause, _)| cause);
    let cause = format!("{cause} at column {}", error.column());
    match text.trim_ascii_start().starts_with(b"[") {
        true => {
            cause
                + "; this is a JSON array, and if it holds the records, give them one by one (`jq -c '.[]'`)"
        }
        false => cause,
    }
}

/// `text` with each number like `12.0` written as `12`, if it has any.
fn with_whole_numbers(text: &[u8]) -> Option<String> {
    // Only a text that is not nested too deeply, as each level is parsed again.
    serde_json::from_slice::<serde_json::Value>(text).ok()?;
    let text = str::from_utf8(text).ok()?;
    let mut open: Vec<&RawValue> = vec![serde_json::from_str(text).ok()?];
    let mut fractions = Vec::new();
    while let Some(value) = open.pop().map(RawValue::get) {
        match value.as_bytes().first()? {
            b'[' => open.extend(serde_json::from_str::<Vec<&RawValue>>(value).ok()?),
            b'{' => open
                .extend(serde_json::from_str::<BTreeMap<String, &RawValue>>(value).ok()?.values()),
            b'"' => {}
            _ => {
                let start = value.as_ptr().addr() - text.as_ptr().addr();
                fractions.push((start + without_zero_fraction(value).len(), start + value.len()));
            }
        }
    }
    fractions.sort_unstable();
    let (mut whole, mut from) = (String::new(), 0);
    for (start, end) in fractions {
        whole += &text[std::mem::replace(&mut from, end)..start];
    }
    Some(whole + &text[from..]).filter(|whole| whole.len() < text.len())
}
