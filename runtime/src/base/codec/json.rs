//! Encoded values as JSON, for people.

use serde_json::{Value, json};

/// JSON has no bytes, and only text for keys.
pub(crate) fn to_json(value: rmpv::Value) -> Value {
    let key = |key| match to_json(key) {
        Value::String(text) => text,
        other => other.to_string(),
    };
    match value {
        rmpv::Value::Array(items) => items.into_iter().map(to_json).collect(),
        rmpv::Value::Map(entries) => {
            entries.into_iter().map(|(k, v)| (key(k), to_json(v))).collect()
        }
        rmpv::Value::Binary(bytes) => {
            let hex: String = bytes.iter().map(|byte| format!("{byte:02x}")).collect();
            json!({ "hex": hex })
        }
        plain => serde_json::to_value(plain).unwrap_or_default(),
    }
}
