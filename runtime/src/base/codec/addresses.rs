//! Network addresses inside `tag`, `untagged` and `flatten` types.
//!
//! They are written as numbers. But serde buffers such a type before it reads it, and its buffer
//! claims to be text, so the address then asks for text. Here it is given that.

use std::net::{IpAddr, SocketAddr};

use rmpv::Value;

use super::typed::{Decoder, Typed};
use super::walk::digest_in_any_order;
use crate::base::error::Result;

/// The value in `bytes`, which may hold addresses.
pub(super) fn decode(bytes: &[u8], decoder: Decoder) -> Result<Box<dyn Typed>> {
    decoder(bytes, false).or_else(|error| decode_as_text(bytes, decoder).ok_or(error))
}

/// The value in `bytes`, if it can be read with its addresses as text, and writes the same again.
pub(super) fn decode_as_text(bytes: &[u8], decoder: Decoder) -> Option<Box<dyn Typed>> {
    let stored: Value = super::decode(bytes).ok()?;
    // An `Ipv4Addr` looks like any four bytes, so those are tried last.
    [false, true].into_iter().find_map(|bare| {
        let mut spelled = stored.clone();
        spell(&mut spelled, bare);
        let text = super::encode(&spelled).ok().filter(|_| spelled != stored)?;
        let value = decoder(&text, true).ok()?;
        let again: Value = super::decode(&(*value).encode().ok()?).ok()?;
        (digest_in_any_order(&again) == digest_in_any_order(&stored)).then_some(value)
    })
}

fn spell(value: &mut Value, bare: bool) {
    if let Some([(variant, inner)]) = value.as_map().map(Vec::as_slice)
        && matches!(variant.as_str(), Some("V4" | "V6"))
        && let Some(text) = address(inner)
    {
        *value = text.into();
    }
    match value {
        Value::Array(items) => items.iter_mut().for_each(|item| spell(item, bare)),
        Value::Map(fields) => {
            for (name, field) in fields {
                spell(name, bare);
                // These are our own lists, which may have four small numbers.
                let is_ours = matches!(name.as_str(), Some("times" | "records" | "delete"));
                match (bare && !is_ours).then(|| address(field)).flatten() {
                    Some(text) => *field = text.into(),
                    None => spell(field, bare),
                }
            }
        }
        _ => {}
    }
}

fn address(value: &Value) -> Option<String> {
    match &value.as_array()?[..] {
        [host, port] => {
            Some(SocketAddr::new(ip(host)?, port.as_u64()?.try_into().ok()?).to_string())
        }
        _ => ip(value).map(|ip| ip.to_string()),
    }
}

fn ip(value: &Value) -> Option<IpAddr> {
    let octets = value.as_array()?.iter().map(|octet| octet.as_u64()?.try_into().ok());
    let octets: Vec<u8> = octets.collect::<Option<_>>()?;
    let four = <[u8; 4]>::try_from(&octets[..]).map(IpAddr::from);
    four.or(<[u8; 16]>::try_from(&octets[..]).map(IpAddr::from)).ok()
}
