//! Cuts running tasks' output at the ends of lines, so that several can print to one place.

use rustc_hash::FxHashMap;

use crate::model::Channel;

/// Output without a line break is given out anyway once it is this long.
const LONGEST_LINE: usize = 1 << 20;

/// The unfinished line of each task and channel, with the run that wrote it.
#[derive(Default)]
pub struct Lines(FxHashMap<(u64, Channel), (u64, Vec<u8>)>);

impl Lines {
    /// Takes more of a task's output, and returns what can be printed now.
    pub fn add(&mut self, index: u64, run: u64, channel: Channel, data: &[u8]) -> Vec<u8> {
        let mut text = self.finish(index, run, channel, data);
        let last_line = data.rsplit(|byte| *byte == b'\n').next().unwrap_or_default();
        let rest = if last_line.len() < data.len() {
            last_line
        } else {
            text.rsplit(|byte| *byte == b'\n').next().unwrap_or_default()
        };
        // Text with a carriage return is given out at once, since a progress bar never ends its line.
        let is_due = rest.len() > LONGEST_LINE || last_line.contains(&b'\r');
        // An incomplete UTF-8 character at the end is held back even then.
        let held = if is_due { rest.utf8_chunks().last().map_or(0, |chunk| chunk.invalid().len()) } else { rest.len() };
        if held > 0 {
            self.0.insert((index, channel), (run, text.split_off(text.len() - held)));
        }
        text
    }

    /// Takes the end of a task's output, and returns all that is left to print.
    pub fn finish(&mut self, index: u64, run: u64, channel: Channel, data: &[u8]) -> Vec<u8> {
        if self.0.is_empty() {
            return data.to_vec();
        }
        let (written_by, mut text) = self.0.remove(&(index, channel)).unwrap_or((run, Vec::new()));
        // An earlier run has left an unfinished line, so it is ended here.
        if written_by != run {
            text.push(b'\n');
        }
        text.extend_from_slice(data);
        text
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_that_is_given_out_early_is_not_cut_inside_a_character() {
        let mut lines = Lines::default();
        let text = "€".repeat(LONGEST_LINE);
        let pieces = text.as_bytes().chunks(1000).map(|data| lines.add(0, 0, Channel::Stdout, data));
        let early: String = pieces.map(|piece| String::from_utf8(piece).unwrap()).collect();
        assert!(
            !early.is_empty()
                && [early.into_bytes(), lines.finish(0, 0, Channel::Stdout, &[])].concat() == text.as_bytes()
        );
    }
}
