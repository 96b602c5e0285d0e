//! A record's fields as names and cells.
//!
//! serde_json walks the record, as JSON tells text from numbers and gives a nested value a form. But the
//! outermost level is cut into cells while it is written, and so needs no parsing.

use std::cell::RefCell;
use std::io::{self, Write};

use csv::ByteRecord;
use serde::Serialize;
use serde_json::ser::{CharEscape, CompactFormatter, Formatter};

use crate::base::codec;
use crate::connector::json;

/// It keeps its memory from one record to the next.
pub(super) struct Cells<'a> {
    null: &'a str,
    is_raw: bool,
    names: ByteRecord,
    cells: ByteRecord,
    /// The name or the cell that is being written.
    open: RefCell<Vec<u8>>,
}

impl<'a> Cells<'a> {
    /// With `is_raw`, text is left as it is even if a spreadsheet would run it.
    pub(super) fn new(null: &'a str, is_raw: bool) -> Self {
        let (names, cells, open) = Default::default();
        Self { null, is_raw, names, cells, open }
    }

    /// The names and the cells of `record`.
    pub(super) fn of(
        &mut self,
        record: &impl Serialize,
    ) -> Result<(&ByteRecord, &ByteRecord), String> {
        codec::measure(record).map_err(|error| error.to_string())?;
        let Self { null, is_raw, names, cells, open } = self;
        names.clear();
        cells.clear();
        open.get_mut().clear();
        let (open, mut has_null) = (Open(open), false);
        let cutter = Cutter {
            null,
            is_raw: *is_raw,
            names,
            cells,
            open,
            has_null: &mut has_null,
            depth: 0,
            is_text: false,
        };
        record
            .serialize(&mut serde_json::Serializer::with_formatter(open, cutter))
            .map_err(json::formless)?;
        if has_null {
            json::check_finite(record)?;
        }
        if names.is_empty() {
            return Err("a row must be a struct or a map, whose fields name the columns".to_owned());
        }
        Ok((names, cells))
    }
}

#[derive(Clone, Copy)]
struct Open<'a>(&'a RefCell<Vec<u8>>);

impl Write for Open<'_> {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.borrow_mut().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct Cutter<'a> {
    null: &'a str,
    is_raw: bool,
    names: &'a mut ByteRecord,
    cells: &'a mut ByteRecord,
    open: Open<'a>,
    has_null: &'a mut bool,
    /// The record's own fields are at 1.
    depth: usize,
    /// Whether what is open is text, and not JSON.
    is_text: bool,
}

impl Cutter<'_> {
    /// Writes punctuation, unless it would stand between cells or around one.
    #[inline]
    fn punctuate(&mut self, mark: &[u8]) -> io::Result<()> {
        if self.depth > 1 { self.open.write_all(mark) } else { Ok(()) }
    }

    fn enter(&mut self, mark: &[u8]) -> io::Result<()> {
        self.depth += 1;
        self.punctuate(mark)
    }

    fn leave(&mut self, mark: &[u8]) -> io::Result<()> {
        self.punctuate(mark).map(|()| self.depth -= 1)
    }

    /// Ends a name or a value, if it is one of the record's own.
    fn cut(&mut self, is_name: bool) -> io::Result<()> {
        if self.depth == 1 {
            let (open, is_text) =
                (&mut *self.open.0.borrow_mut(), std::mem::take(&mut self.is_text));
            if is_text && !self.is_raw && is_formula(open) {
                open.insert(0, b'\'');
            }
            let cell = if !is_text && open == b"null" { self.null.as_bytes() } else { &open[..] };
            if is_name { &mut *self.names } else { &mut *self.cells }.push_field(cell);
            open.clear();
        }
        Ok(())
    }
}

/// Whether a spreadsheet would run this text.
fn is_formula(text: &[u8]) -> bool {
    const SIGNS: [char; 8] = ['=', '+', '-', '@', '＝', '＋', '－', '＠'];
    match text {
        [] | [b'0'..=b'9' | b'A'..=b'Z' | b'a'..=b'z', ..] => false,
        [b'\t' | b'\r' | b'\n', ..] => true,
        // A decimal is text to serde.
        [b'-', rest @ ..] if !rest.is_empty() => {
            !rest.iter().all(|&it| it.is_ascii_digit() || it == b'.')
        }
        _ => String::from_utf8_lossy(text).trim_start().starts_with(SIGNS),
    }
}

macro_rules! steps {
    ($cutter:ident; $($method:ident($($name:ident: $type:ty)?) => $body:expr,)*) => {$(
        #[inline]
        fn $method<W: ?Sized + Write>(&mut self, _: &mut W, $($name: $type)?) -> io::Result<()> {
            let $cutter = self;
            $body
        }
    )*};
}

impl Formatter for Cutter<'_> {
    steps! { it;
        begin_object() => it.enter(b"{"),
        end_object() => it.leave(b"}"),
        begin_array() => it.enter(b"["),
        end_array() => it.leave(b"]"),
        begin_object_key(is_first: bool) => if is_first { Ok(()) } else { it.punctuate(b",") },
        end_object_key() => it.cut(true),
        begin_object_value() => it.punctuate(b":"),
        end_object_value() => it.cut(false),
        begin_string() => it.punctuate(b"\""),
        end_string() => {
            it.is_text = it.depth == 1;
            it.punctuate(b"\"")
        },
        write_null() => {
            *it.has_null = true;
            it.open.write_all(b"null")
        },
        write_char_escape(escape: CharEscape) => match it.depth {
            1 => it.open.write_all(&[unescaped(escape)]),
            _ => CompactFormatter.write_char_escape(&mut it.open, escape),
        },
    }
}

fn unescaped(escape: CharEscape) -> u8 {
    match escape {
        CharEscape::Quote => b'"',
        CharEscape::ReverseSolidus => b'\\',
        CharEscape::Solidus => b'/',
        CharEscape::Backspace => 0x08,
        CharEscape::FormFeed => 0x0c,
        CharEscape::LineFeed => b'\n',
        CharEscape::CarriageReturn => b'\r',
        CharEscape::Tab => b'\t',
        CharEscape::AsciiControl(byte) => byte,
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use serde_json::{Value, json};

    use super::*;

    fn text(random: &mut fastrand::Rng) -> String {
        let letters =
            ['a', '"', '\\', '/', '\n', '\r', '\t', '\u{8}', '\u{c}', '\0', 'é', '{', ','];
        (0..random.usize(..4)).map(|_| letters[random.usize(..letters.len())]).collect()
    }

    fn value(random: &mut fastrand::Rng, depth: u8) -> Value {
        let count = random.usize(..3);
        match random.u8(..if depth < 3 { 8 } else { 6 }) {
            0 => Value::Null,
            1 => json!(random.bool()),
            2 => json!(random.i64(..)),
            3 => json!(random.f64()),
            4 => json!("null"),
            5 => json!(text(random)),
            6 => (0..count).map(|_| value(random, depth + 1)).collect(),
            _ => (0..count).map(|_| (text(random), value(random, depth + 1))).collect(),
        }
    }

    #[test]
    fn text_stays_text_and_any_other_cell_is_its_json() {
        let mut cells = Cells::new("NA", true);
        for seed in 0..2000 {
            let random = &mut fastrand::Rng::with_seed(seed);
            let row: BTreeMap<_, _> = (0..4).map(|_| (text(random), value(random, 0))).collect();
            let cell = |value: &Value| match value {
                Value::Null => "NA".to_owned(),
                Value::String(text) => text.clone(),
                other => other.to_string(),
            };
            let expected = (row.keys().collect(), row.values().map(cell).collect());
            assert_eq!(cells.of(&row), Ok((&expected.0, &expected.1)), "seed {seed}");
            assert!(cells.of(&[&row]).is_err() && cells.of(&text(random)).is_err());
        }
    }
}
