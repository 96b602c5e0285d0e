//! Opening one text, and the sources of a single file.
//!
//! [`FileSource`](crate::FileSource) opens each of its files in the same way. These two have only the
//! place within their file as a position, and that is stored, so they are types of their own.

use std::marker::PhantomData;
use std::path::PathBuf;

use super::aside::Aside;
use super::csv::{CsvOptions, find_header};
use super::json_lines::JsonLines;
use super::lines::{FilePosition, Text};
use crate::base::data::{Data, Part};
use crate::base::failure::Failure;
use crate::connector::fields::field_names;
use crate::dataflow::endpoint::{Batch, Guarantee, Source};

pub(super) async fn open_json_lines<T: Data>(
    text: &Text,
    at: FilePosition,
) -> Result<Aside<T>, Failure> {
    let fields = field_names::<T>();
    Aside::open(text, move |text| Ok((text.seek(at)?, JsonLines(text.partitions(fields))))).await
}

pub(super) async fn open_csv<T: Data>(
    text: &Text,
    options: CsvOptions,
    at: FilePosition,
) -> Result<Aside<T>, Failure> {
    let fields = field_names::<T>();
    let prepare = move |text: &Text| {
        // The saved position goes first, as it is the one that has to be checked.
        let resumed = text.seek(at)?;
        let (layout, first_row) = find_header(text, fields, options)?;
        Ok((if at.offset > 0 { resumed } else { text.seek(first_row)? }, layout))
    };
    Aside::open(text, prepare).await
}

/// Reads a JSON Lines file to its end.
///
/// A byte order mark, any line endings, blank lines and a missing final newline are all fine. A
/// line that is not a `T`, is over 16 MiB, or is nested over 64 deep, is a poison record.
#[derive(Clone, Debug)]
pub struct JsonLinesSource<T> {
    text: Text,
    options: (),
    record: PhantomData<fn() -> T>,
}

/// Reads a CSV file to its end, one `T` a row, matching columns to fields by name.
///
/// The header is the first line that names the fields of `T`, so a title may stand above it. Its
/// case and spacing do not matter, and it decides the delimiter: comma, semicolon, tab or bar. A
/// byte order mark, any line endings, blank rows and a missing final newline are fine, and values
/// without quotes are trimmed. `12.0` is a whole number, and a header that comes again is passed over. A row that
/// is not a `T`, has another number of fields than the header, or is over 16 MiB, is a poison record.
///
/// ```
/// # use standfast::{Config, CsvSource, Job, block_on};
/// #[derive(Clone, serde::Serialize, serde::Deserialize)]
/// struct Sale {
///     unit_price: u32,
/// }
///
/// # let job = Job::new("example");
/// let sales = job.source("sales", CsvSource::embedded("sales.csv", "Item;Unit Price\ntea;3\n"));
/// let prices = sales.map(|sale: Sale| sale.unit_price).output("prices");
/// # let _running = block_on(job.start(Config::new()))?;
/// assert_eq!(block_on(prices.into_vec())?, [3]);
/// # Ok::<(), standfast::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct CsvSource<T> {
    text: Text,
    options: CsvOptions,
    record: PhantomData<fn() -> T>,
}

impl<T> CsvSource<T> {
    /// Reads these values as empty ones, in every column. So an `Option` has them as `None`.
    ///
    /// ```
    /// # use standfast::{Config, CsvSource, Job, block_on};
    /// #[derive(Clone, serde::Serialize, serde::Deserialize)]
    /// struct Flight {
    ///     delay: Option<i32>,
    /// }
    ///
    /// # let job = Job::new("example");
    /// let flights = CsvSource::<Flight>::embedded("flights.csv", "delay\n5\nNA\n").nulls(["NA"]);
    /// let delays = job.source("flights", flights).map(|flight| flight.delay).output("delays");
    /// # let _running = block_on(job.start(Config::new()))?;
    /// assert_eq!(block_on(delays.into_vec())?, [Some(5), None]);
    /// # Ok::<(), standfast::Error>(())
    /// ```
    #[must_use]
    pub fn nulls(mut self, values: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.options.nulls = values.into_iter().map(Into::into).collect();
        self
    }
}

macro_rules! text_source {
    ($name:ident, $open:expr) => {
        impl<T: Data> $name<T> {
            /// A source of the file at `path`.
            pub fn new(path: impl Into<PathBuf>) -> Self {
                Self::of(Text::file(path.into()))
            }

            /// A source of text that is part of the program. `name` stands for it in messages.
            pub fn embedded(name: &str, text: &'static str) -> Self {
                Self::of(Text::embedded(name, text.as_bytes()))
            }

            fn of(text: Text) -> Self {
                Self { text, options: Default::default(), record: PhantomData }
            }
        }

        impl<T: Data> Source for $name<T> {
            type Record = T;
            type Position = FilePosition;
            type Reader = Aside<T>;

            async fn open(&self, at: FilePosition, _: Part) -> Result<Aside<T>, Failure> {
                $open(&self.text, self.options.clone(), at).await
            }

            async fn read(
                &self,
                reader: &mut Aside<T>,
                batch: &mut Batch<T>,
            ) -> Result<FilePosition, Failure> {
                reader.read(batch).await
            }

            fn is_bounded(&self) -> bool {
                true
            }

            fn guarantee(&self) -> Guarantee {
                Guarantee::ExactlyOnce
            }
        }
    };
}

text_source!(JsonLinesSource, |text, (), at| open_json_lines(text, at));
text_source!(CsvSource, open_csv);
