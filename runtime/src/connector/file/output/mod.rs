//! Writing files.
//!
//! A batch's files are written under hidden names, are durable once it is prepared, and get their
//! real names when it is committed. A hidden marker says which job the folder belongs to.

mod cells;
mod csv;
mod drafts;
mod encoder;
mod encoding;
mod json_lines;
mod publishing;
mod sink;

pub use self::json_lines::JsonLinesSink;
pub use self::sink::FileSink;
