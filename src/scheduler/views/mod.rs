//! Answers to reads. Nothing here changes a table.

mod actors;
mod counters;
mod jobs;
mod overview;
mod records;
mod status;
mod waiting;
mod whereabouts;

pub use counters::Counters;
