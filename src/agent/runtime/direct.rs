//! The connections on which handles call this node's members without the server.

use std::{io, sync::Arc, time::Duration};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::{task::JoinSet, time::timeout};

use super::node::Node;
use crate::{
    model::HandleId,
    values::{DirectCaller, DirectConnection},
    wire::data::DirectReply,
};

/// Each takes two descriptors. Further handles call through the server.
const MOST_CONNECTIONS: usize = 256;
/// An owner hangs up sooner, unless it has vanished.
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(super) struct DirectConnections(Mutex<FxHashMap<HandleId, Arc<DirectConnection>>>);

impl DirectConnections {
    pub fn send(&self, replies: Vec<(HandleId, DirectReply)>) {
        for (handle, reply) in replies {
            self.0.lock().get(&handle).inspect(|connection| connection.send(&reply));
        }
    }
}

impl Node {
    pub(super) async fn serve_direct_callers(self: Arc<Self>) {
        let mut callers = self.setup.values.direct_callers();
        let mut tasks = JoinSet::new();
        while let Some(caller) = callers.recv().await {
            while tasks.try_join_next().is_some() {}
            if tasks.len() < MOST_CONNECTIONS {
                tasks.spawn(self.clone().serve_direct_caller(caller));
            }
        }
    }

    async fn serve_direct_caller(self: Arc<Self>, caller: DirectCaller) -> io::Result<()> {
        let DirectCaller { lease, handle, .. } = caller;
        let connection = Arc::new(caller.accept()?);
        self.direct.0.lock().insert(handle, connection.clone());
        while let Ok(Ok(call)) = timeout(IDLE_TIMEOUT, connection.receive()).await {
            if let Err(refusal) = self.update(|state| state.take_direct_call(lease, handle, call)) {
                connection.send(&refusal);
            }
        }
        // The handle may have connected again meanwhile.
        self.direct.0.lock().retain(|_, other| !Arc::ptr_eq(other, &connection));
        Ok(())
    }
}
