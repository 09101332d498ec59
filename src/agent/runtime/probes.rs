//! The agent's health port. The agent is live while its main loop runs, with or without a server, and ready while it
//! takes tasks.

use std::{sync::Arc, time::Duration};

use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;
use tonic::service::Routes;

use super::node::Node;
use crate::transport::{
    health::{Reporter, State},
    listener::Listener,
};

const CHECK_INTERVAL: Duration = Duration::from_millis(100);
/// The state is ticked four times a second, so a tick that is this late means that the agent is stuck.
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
            let state = &node.locked.lock().state;
            State {
                is_live: state.dismissal().is_some() || node.now() < state.next_tick() + OVERDUE,
                is_ready: state.heartbeat().is_some() && !state.is_draining() && state.dismissal().is_none(),
            }
        });
        tokio::time::sleep(CHECK_INTERVAL).await;
    }
}
