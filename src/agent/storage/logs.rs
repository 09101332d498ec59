//! The latest output of each task and member, in memory, for `billet logs`.
//!
//! Each has a limit of its own, so that one which prints much does not push out the last words of one that hangs.

use std::collections::{BTreeMap, VecDeque};

use bytes::Bytes;
use itertools::Itertools;
use parking_lot::Mutex;

use crate::{
    agent::state::Assignment,
    model::{Channel, JobId, inspection::Inspection, limits},
    wire::{api, values::channel_to},
};

/// What a piece and a log take beside the output.
const PIECE_OVERHEAD_BYTES: usize = 64;
const LOG_OVERHEAD_BYTES: usize = 512;

/// The job or actor, and the position of the log's first piece.
type Key = (JobId, u64);

#[derive(Default)]
pub struct Logs(Mutex<Table>);

#[derive(Default)]
struct Table {
    logs: BTreeMap<Key, Log>,
    /// Pieces are numbered across all logs, so that one number says how far somebody has read.
    last_position: u64,
    /// The logs that get no more output, the oldest first.
    ended: VecDeque<Key>,
    ended_bytes: usize,
}

struct Log {
    index: u64,
    attempt: u32,
    pieces: VecDeque<(u64, Channel, Bytes)>,
    bytes: usize,
    /// The position of the last piece that has been dropped.
    dropped_until: u64,
}

/// Adds to one log. It costs nothing until the first write.
pub struct LogWriter<'a> {
    logs: &'a Logs,
    assignment: &'a Assignment,
    key: Option<Key>,
}

impl Logs {
    pub fn writer<'a>(&'a self, assignment: &'a Assignment) -> LogWriter<'a> {
        LogWriter { logs: self, assignment, key: None }
    }

    /// Returns the pieces after this position, up to about `most_bytes` of them.
    pub fn read(&self, about: &Inspection, after: u64, most_bytes: usize) -> api::InspectionAnswer {
        let table = self.0.lock();
        let logs = about.ids.iter().flatten().flat_map(|id| table.logs.range((*id, 0)..=(*id, u64::MAX)));
        let new = logs.filter(|((id, _), log)| about.is_about(*id, log.index)).flat_map(|(_, log)| {
            let first = log.pieces.partition_point(|(position, ..)| *position <= after);
            let has_gap = log.dropped_until > after;
            log.pieces.range(first..).enumerate().map(move |(at, piece)| (piece, log, has_gap && at == 0))
        });
        let mut answer = api::InspectionAnswer::default();
        let mut bytes = 0;
        for ((position, channel, data), log, follows_gap) in new.sorted_by_key(|((position, ..), ..)| *position) {
            answer.has_more = bytes >= most_bytes;
            if answer.has_more {
                break;
            }
            bytes += data.len() + PIECE_OVERHEAD_BYTES;
            answer.position = *position;
            let (index, attempt, channel) = (log.index, log.attempt, channel_to(*channel));
            answer.pieces.push(api::LogPiece { index, attempt, channel, data: data.clone(), follows_gap });
        }
        answer
    }
}

impl LogWriter<'_> {
    pub fn write(&mut self, channel: Channel, data: &[u8]) {
        if data.is_empty() {
            return;
        }
        let data = Bytes::copy_from_slice(&data[data.len().saturating_sub(limits::LOG_BYTES)..]);
        let Assignment { context, task, .. } = self.assignment;
        let table = &mut *self.logs.0.lock();
        table.last_position += 1;
        let key = *self.key.get_or_insert((context.job.job, table.last_position));
        let log = table.logs.entry(key).or_insert_with(|| Log {
            index: task.index,
            attempt: task.attempt,
            pieces: VecDeque::new(),
            bytes: 0,
            dropped_until: 0,
        });
        log.bytes += data.len() + PIECE_OVERHEAD_BYTES;
        while log.bytes > limits::LOG_BYTES
            && let Some((position, _, dropped)) = log.pieces.pop_front()
        {
            log.bytes -= dropped.len() + PIECE_OVERHEAD_BYTES;
            log.dropped_until = position;
        }
        log.pieces.push_back((table.last_position, channel, data));
    }
}

impl Drop for LogWriter<'_> {
    fn drop(&mut self) {
        let Some(key) = self.key else { return };
        let table = &mut *self.logs.0.lock();
        table.ended.push_back(key);
        table.ended_bytes += table.logs[&key].bytes + LOG_OVERHEAD_BYTES;
        while table.ended_bytes > limits::ENDED_LOGS_BYTES
            && let Some(oldest) = table.ended.pop_front().and_then(|key| table.logs.remove(&key))
        {
            table.ended_bytes -= oldest.bytes + LOG_OVERHEAD_BYTES;
        }
    }
}
