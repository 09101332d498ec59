//! Cuts running tasks' output at the ends of lines, so that several can print to one place.

use rustc_hash::FxHashMap;

use crate::model::Channel;

/// Output without a line break is given out anyway once it is this long.
const LONGEST_LINE: usize = 64 << 10;

/// The unfinished line of each task and channel.
#[derive(Default)]
pub struct Lines(FxHashMap<(u64, Channel), Vec<u8>>);

impl Lines {
    /// Takes more of a task's output, and returns what can be printed now.
    pub fn add(&mut self, index: u64, channel: Channel, data: &[u8]) -> Vec<u8> {
        let mut text = self.finish(index, channel, data);
        let end = text.iter().rposition(|byte| *byte == b'\n').map_or(0, |at| at + 1);
        // A progress bar never ends its line.
        let is_redrawn = text[end..].contains(&b'\r');
        if !is_redrawn && (1..=LONGEST_LINE).contains(&(text.len() - end)) {
            self.0.insert((index, channel), text.split_off(end));
        }
        text
    }

    /// Takes the end of a task's output, and returns all that is left to print.
    pub fn finish(&mut self, index: u64, channel: Channel, data: &[u8]) -> Vec<u8> {
        let mut text = self.0.remove(&(index, channel)).unwrap_or_default();
        text.extend_from_slice(data);
        text
    }
}
