//! `billet logs`.

use std::{
    io::{self, Write},
    pin::pin,
};

use clap::Args;
use futures_util::TryStreamExt;

use super::{
    ExitCode, SUCCESS,
    output::{Output, note, note_silent, write_json},
};
use crate::{
    client::Client,
    wire::api::{Channel, LogPiece},
};

#[derive(Args)]
pub struct Logs {
    /// The id or the name of a job or an actor
    #[arg(value_name = "JOB-OR-ACTOR")]
    target: String,
    /// Only the task or the member with this index. Otherwise each line starts with the index, if there are several
    #[arg(long, value_name = "INDEX")]
    task: Option<u64>,
    /// Go on until the job or the actor has ended
    #[arg(long, short)]
    follow: bool,
}

impl Logs {
    pub async fn run(self, client: &Client, output: Output) -> anyhow::Result<ExitCode> {
        let mut responses = pin!(client.logs(client.target(&self.target, self.task), self.follow));
        let (mut stdout, mut stderr) = (Tagger::new(io::stdout()), Tagger::new(io::stderr()));
        let mut is_empty = true;
        while let Some(response) = responses.try_next().await? {
            note_silent(&response.silent_nodes);
            let is_tagged = self.task.is_none() && !response.is_single;
            for piece in &response.pieces {
                is_empty = false;
                if piece.follows_gap && !output.json {
                    note(format_args!(
                        "some output of task {} is left out, since nodes keep only the latest",
                        piece.index
                    ));
                }
                match piece.channel() {
                    _ if output.json => write_json(io::stdout(), piece)?,
                    Channel::Stderr => stderr.write(piece, is_tagged)?,
                    _ => stdout.write(piece, is_tagged)?,
                }
            }
        }
        if is_empty {
            note("it has printed nothing, or so long ago that its nodes no longer have it");
        }
        Ok(SUCCESS)
    }
}

/// Writes pieces so that no line has output of two tasks.
struct Tagger<W> {
    writer: W,
    /// The index and the attempt whose line is not finished.
    open_line: Option<(u64, u32)>,
}

impl<W: Write> Tagger<W> {
    fn new(writer: W) -> Self {
        Self { writer, open_line: None }
    }

    fn write(&mut self, piece: &LogPiece, is_tagged: bool) -> io::Result<()> {
        let source = (piece.index, piece.attempt);
        let mut text = Vec::new();
        if self.open_line.take_if(|open| *open != source).is_some() {
            text.push(b'\n');
        }
        for line in piece.data.split_inclusive(|byte| *byte == b'\n') {
            if is_tagged && self.open_line.is_none() {
                write!(text, "{}: ", piece.index)?;
            }
            text.extend(line);
            self.open_line = (!line.ends_with(b"\n")).then_some(source);
        }
        self.writer.write_all(&text)?;
        self.writer.flush()
    }
}
