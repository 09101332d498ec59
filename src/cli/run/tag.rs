//! `--tag`: puts the item and a tab before each line of a task's output.

pub struct Tagger<'a> {
    item: &'a [u8],
    is_inside_line: bool,
}

impl<'a> Tagger<'a> {
    pub fn new(item: &'a [u8]) -> Self {
        Self { item, is_inside_line: false }
    }

    /// Takes the next piece of one channel's output.
    pub fn tag(&mut self, piece: &[u8]) -> Vec<u8> {
        let mut tagged = Vec::new();
        for line in piece.split_inclusive(|byte| *byte == b'\n') {
            if !std::mem::replace(&mut self.is_inside_line, !line.ends_with(b"\n")) {
                tagged.extend_from_slice(self.item);
                tagged.push(b'\t');
            }
            tagged.extend_from_slice(line);
        }
        tagged
    }
}
