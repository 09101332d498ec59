//! The agent's health port. It is live while it keeps time, whatever the server does, and ready while it takes tasks.

use std::{sync::Arc, time::Duration};

use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;
use tonic::service::Routes;
use tonic_health::server::HealthReporter;

use super::node::Node;
use crate::wire::{
    health::{LIVENESS, READINESS, report, service},
    listener::Listener,
};

const LOOK_INTERVAL: Duration = Duration::from_millis(100);
/// The ledger is ticked four times a second.
const OVERDUE: Duration = Duration::from_secs(4);

pub async fn serve(listener: Listener, node: Arc<Node>) {
    let reporter = HealthReporter::new();
    report(&reporter, &[LIVENESS], true).await;
    report(&reporter, &READINESS, false).await;

    tokio::select! {
        _ = listener.serve(Routes::new(service(&reporter)), Handle::current(), CancellationToken::new()) => {}
        () = watch(&node, &reporter) => {}
    }
}

async fn watch(node: &Node, reporter: &HealthReporter) {
    let (mut was_live, mut was_ready) = (true, false);
    loop {
        let (is_live, is_ready) = {
            let ledger = &node.state.lock().ledger;
            (node.now() < ledger.next_tick + OVERDUE, ledger.heartbeat.is_some() && !ledger.is_draining())
        };
        if std::mem::replace(&mut was_live, is_live) != is_live {
            report(reporter, &[LIVENESS], is_live).await;
        }
        if std::mem::replace(&mut was_ready, is_ready) != is_ready {
            report(reporter, &READINESS, is_ready).await;
        }
        tokio::time::sleep(LOOK_INTERVAL).await;
    }
}
