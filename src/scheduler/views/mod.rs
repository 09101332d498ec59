//! Answers to reads. Nothing here changes a table.

mod counters;
mod overview;
mod records;
mod waiting;

pub use counters::Counters;
