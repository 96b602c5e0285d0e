//! Matching the columns of a CSV file to the fields of a type.

use std::collections::BTreeSet;

use csv::StringRecord;

/// A name without its case, spaces or punctuation.
pub(super) fn plain(name: &str) -> String {
    name.chars().filter(|c| c.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

pub(super) fn respell(header: &StringRecord, fields: &[&'static str]) -> StringRecord {
    let exact = |name: &str| header.iter().any(|column| column == name);
    let field = |column| {
        let alike = fields.iter().find(|field| !exact(field) && plain(field) == plain(column));
        alike.copied().unwrap_or(column)
    };
    header.iter().map(field).collect()
}

/// How a row is the header again, as where files were joined.
#[derive(Debug, PartialEq)]
pub(super) enum Repeat {
    Alike,
    InAnotherOrder,
}

/// A value without its case and spacing. Its signs and points count.
fn words(value: &str) -> impl Iterator<Item = char> {
    value.chars().filter(|c| !c.is_whitespace() && *c != '_').flat_map(char::to_lowercase)
}

pub(super) fn repeats(row: &StringRecord, header: &StringRecord) -> Option<Repeat> {
    // Nearly every row is told apart by a letter or two. A header of numbers looks like any row.
    let first = row.iter().find(|value| value.contains(char::is_alphabetic))?;
    header.iter().find(|column| words(first).eq(words(column)))?;
    let names = |all: &StringRecord| {
        let named = all.iter().enumerate().filter(|(_, name)| !name.is_empty());
        named.map(|(index, name)| (String::from_iter(words(name)), index)).collect::<BTreeSet<_>>()
    };
    let (ours, theirs) = (names(row), names(header));
    if ours == theirs {
        return Some(Repeat::Alike);
    }
    let has_all = ours.iter().map(|it| &it.0).eq(theirs.iter().map(|it| &it.0));
    (has_all && ours.len() > 1).then_some(Repeat::InAnotherOrder)
}
