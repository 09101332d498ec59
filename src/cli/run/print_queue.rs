//! The queue to the printer's thread. It is bounded in bytes, since one result can have up to 256 MiB.

use tokio::sync::{mpsc, watch};

use super::print::Print;

const QUEUED_BYTES: usize = 4 << 20;
const BATCH_PRINTS: usize = 64;

pub struct PrintQueue {
    prints: mpsc::UnboundedSender<Print>,
    queued_bytes: watch::Sender<usize>,
}

pub struct QueuedPrints {
    prints: mpsc::UnboundedReceiver<Print>,
    queued_bytes: watch::Sender<usize>,
    /// The size of the batch that is being printed.
    taken_bytes: usize,
}

pub fn new() -> (PrintQueue, QueuedPrints) {
    let (sender, receiver) = mpsc::unbounded_channel();
    let queued_bytes = watch::Sender::new(0);
    let queue = PrintQueue { prints: sender, queued_bytes: queued_bytes.clone() };
    (queue, QueuedPrints { prints: receiver, queued_bytes, taken_bytes: 0 })
}

impl PrintQueue {
    pub async fn wait_for_room(&self) {
        _ = self.queued_bytes.subscribe().wait_for(|bytes| *bytes < QUEUED_BYTES).await;
    }

    pub fn push(&self, print: Print) {
        self.queued_bytes.send_modify(|bytes| *bytes += print.weight());
        // If the printer has stopped, `closed` says so.
        _ = self.prints.send(print);
    }

    pub async fn closed(&self) {
        self.prints.closed().await;
    }
}

impl QueuedPrints {
    /// Frees the room of the last batch, and waits for the next. Returns false at the end.
    pub fn next_batch(&mut self, batch: &mut Vec<Print>) -> bool {
        self.queued_bytes.send_modify(|bytes| *bytes -= self.taken_bytes);
        let count = self.prints.blocking_recv_many(batch, BATCH_PRINTS);
        self.taken_bytes = batch.iter().map(Print::weight).sum();
        count > 0
    }
}
