//! A check of MessagePack's structure that neither recurses nor allocates by what it reads.

use rmp::Marker;

/// Room for the deepest value that may be encoded, at two containers a level.
const DEEPEST: usize = 2 * super::walk::DEEPEST_WRAPPED;
const CUT_SHORT: &str = "the value is cut short";

/// Succeeds if `bytes` are exactly one value, with every length backed by bytes.
pub(super) fn check(mut bytes: &[u8]) -> Result<(), &'static str> {
    let mut outer = Vec::new();
    let mut values_left = 1u64;
    loop {
        while values_left == 0 {
            match outer.pop() {
                Some(left) => values_left = left,
                None if bytes.is_empty() => return Ok(()),
                None => return Err("stray bytes follow the value"),
            }
        }
        values_left -= 1;
        let (skip, children) = header(&mut bytes)?;
        bytes = bytes.get(skip as usize..).ok_or(CUT_SHORT)?;
        if children > 0 {
            if outer.len() == DEEPEST {
                return Err("the value is nested too deeply");
            }
            outer.push(std::mem::replace(&mut values_left, children));
        }
    }
}

/// Reads a value's header: how many bytes, and how many values, make up its body.
#[inline]
fn header(bytes: &mut &[u8]) -> Result<(u64, u64), &'static str> {
    let mut read = |width: usize| -> Result<u64, &'static str> {
        let field = bytes.split_off(..width).ok_or(CUT_SHORT)?;
        Ok(field.iter().fold(0, |number, &byte| number << 8 | u64::from(byte)))
    };
    Ok(match Marker::from_u8(read(1)? as u8) {
        Marker::FixPos(_) | Marker::FixNeg(_) | Marker::Null | Marker::True | Marker::False => {
            (0, 0)
        }
        Marker::U8 | Marker::I8 => (1, 0),
        Marker::U16 | Marker::I16 | Marker::FixExt1 => (2, 0),
        Marker::U32 | Marker::I32 | Marker::F32 => (4, 0),
        Marker::U64 | Marker::I64 | Marker::F64 => (8, 0),
        Marker::FixExt2 => (3, 0),
        Marker::FixExt4 => (5, 0),
        Marker::FixExt8 => (9, 0),
        Marker::FixExt16 => (17, 0),
        Marker::FixStr(length) => (length.into(), 0),
        Marker::Str8 | Marker::Bin8 => (read(1)?, 0),
        Marker::Str16 | Marker::Bin16 => (read(2)?, 0),
        Marker::Str32 | Marker::Bin32 => (read(4)?, 0),
        Marker::Ext8 => (read(1)? + 1, 0),
        Marker::Ext16 => (read(2)? + 1, 0),
        Marker::Ext32 => (read(4)? + 1, 0),
        Marker::FixArray(length) => (0, length.into()),
        Marker::Array16 => (0, read(2)?),
        Marker::Array32 => (0, read(4)?),
        Marker::FixMap(length) => (0, u64::from(length) * 2),
        Marker::Map16 => (0, read(2)? * 2),
        Marker::Map32 => (0, read(4)? * 2),
        Marker::Reserved => return Err("the value holds a reserved byte"),
    })
}
