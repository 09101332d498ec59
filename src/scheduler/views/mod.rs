//! Answers to reads. Nothing here changes a table.

mod actors;
mod counters;
mod overview;
mod records;
mod waiting;

pub use counters::Counters;
