//! The items of `--each-line` and `--array`, read as they are needed.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, IsTerminal, Read},
    path::Path,
    str::FromStr,
};

use anyhow::{Context, ensure};
use bytes::Bytes;

use crate::{model::limits, system::without_byte_order_mark};

/// A larger file is not read twice only to count its items.
const COUNTED_BYTES: u64 = 32 << 20;

pub struct Items {
    all: Box<dyn Iterator<Item = anyhow::Result<Bytes>> + Send>,
    pub are_typed: bool,
    /// How many there are, if that is cheap to find out.
    pub total: Option<u64>,
}

impl Iterator for Items {
    type Item = anyhow::Result<Bytes>;

    fn next(&mut self) -> Option<Self::Item> {
        self.all.next()
    }
}

impl Items {
    pub fn lines(path: &Path, null: bool) -> io::Result<Self> {
        let is_small_file =
            path != "-" && path.metadata().is_ok_and(|file| file.is_file() && file.len() <= COUNTED_BYTES);
        let total =
            is_small_file.then(|| Self::read(path, null).map(|items| items.map_while(Result::ok).count() as u64));
        Ok(Self { total: total.transpose()?, ..Self::read(path, null)? })
    }

    fn read(path: &Path, null: bool) -> io::Result<Self> {
        let source: Box<dyn Read + Send> =
            if path == "-" { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
        if path.is_dir() && path != "-" {
            return Err(io::ErrorKind::IsADirectory.into());
        }
        // The check for a byte order mark waits until the first item is wanted, since reading a pipe may block.
        let reader =
            std::iter::once_with(
                move || if null { Ok(Box::new(BufReader::new(source)) as _) } else { without_mark(source) },
            );
        let all = reader.flat_map(move |reader| {
            let mut reader = Some(reader.map_err(anyhow::Error::from));
            std::iter::from_fn(move || match reader.take()? {
                Ok(mut open) => next_item(&mut open, null).inspect(|_| reader = Some(Ok(open))).transpose(),
                Err(error) => Some(Err(error)),
            })
        });
        Ok(Self { all: Box::new(all), are_typed: path == "-" && io::stdin().is_terminal(), total: None })
    }
}

/// Decodes UTF-16 or drops UTF-8's mark, if the input starts with a byte order mark. Other input bypasses the decoder,
/// which would wait for three bytes from a pipe.
fn without_mark(source: Box<dyn Read + Send>) -> io::Result<Box<dyn BufRead + Send>> {
    let mut reader = BufReader::new(source);
    if reader.fill_buf()?.first().is_none_or(u8::is_ascii) {
        return Ok(Box::new(reader));
    }
    Ok(Box::new(BufReader::new(without_byte_order_mark(reader))))
}

/// A line ends with LF or CR. Empty items are skipped, so CRLF needs nothing more.
fn next_item(reader: &mut impl BufRead, null: bool) -> anyhow::Result<Option<Bytes>> {
    let ends: &[u8] = if null { b"\0" } else { b"\n\r" };
    let longest = limits::DETACHED_PAYLOAD_BYTES;
    let mut item = Vec::new();
    loop {
        let buffer = reader.fill_buf().context("cannot read the items")?;
        let end = buffer.iter().position(|byte| ends.contains(byte));
        let taken = end.map_or(buffer.len(), |end| end + 1);
        item.extend_from_slice(&buffer[..end.unwrap_or(taken)]);
        reader.consume(taken);
        ensure!(
            item.len() <= longest,
            "an item is longer than {longest} bytes; if items end with NUL bytes, pass --null"
        );
        if taken == 0 || (end.is_some() && !item.is_empty()) {
            return Ok((!item.is_empty()).then(|| item.into()));
        }
    }
}

#[derive(Clone)]
pub struct Array(Vec<Range>);

#[derive(Clone)]
struct Range {
    first: u64,
    last: u64,
    step: usize,
    /// Numbers are padded with zeros if the first is, as in a shell's `{001..100}`.
    width: usize,
}

impl FromStr for Array {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.contains('%') {
            return Err("give the most that may run at once with -j, as in --array 1-100 -j 10".into());
        }
        let range = |text: &str| {
            let (range, step) = text.trim().split_once(':').unwrap_or((text.trim(), "1"));
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let width = if first.starts_with('0') { first.len() } else { 0 };
            let range = Range { first: first.parse().ok()?, last: last.parse().ok()?, step: step.parse().ok()?, width };
            (range.first <= range.last && range.step > 0).then_some(range)
        };
        text.split(',')
            .map(range)
            .collect::<Option<_>>()
            .map(Self)
            .ok_or_else(|| "write rising ranges, such as 1-100, 0-90:10 or 1,5,7-9".into())
    }
}

impl Array {
    pub fn items(&self) -> Items {
        let items = |Range { first, last, step, width }| {
            (first..=last).step_by(step).map(move |number| Ok(format!("{number:0width$}").into()))
        };
        let counts = self.0.iter().map(|range| ((range.last - range.first) / range.step as u64).saturating_add(1));
        let total = Some(counts.fold(0, u64::saturating_add));
        Items { all: Box::new(self.0.clone().into_iter().flat_map(items)), are_typed: false, total }
    }
}
