//! The agent's health port. It is live while it keeps time, whatever the server does, and ready while it takes tasks.

use std::{sync::Arc, time::Duration};

use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;
use tonic::service::Routes;

use super::node::Node;
use crate::wire::{
    health::{Reporter, State},
    listener::Listener,
};

const LOOK_INTERVAL: Duration = Duration::from_millis(100);
/// The ledger is ticked four times a second.
const OVERDUE: Duration = Duration::from_secs(4);

pub async fn serve(listener: Listener, node: Arc<Node>) {
    let reporter = Reporter::new(&[]);
    tokio::select! {
        _ = listener.serve(Routes::new(reporter.service()), Handle::current(), CancellationToken::new()) => {}
        () = watch(&node, &reporter) => {}
    }
}

async fn watch(node: &Node, reporter: &Reporter) {
    loop {
        reporter.report({
            let ledger = &node.state.lock().ledger;
            State {
                is_live: node.now() < ledger.next_tick + OVERDUE,
                is_ready: ledger.heartbeat.is_some() && !ledger.is_draining(),
            }
        });
        tokio::time::sleep(LOOK_INTERVAL).await;
    }
}
