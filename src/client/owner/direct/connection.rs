//! An owner's direct connections. The thread that makes a call writes it, and a task for each connection reads.

use std::{io, sync::Arc, time::Duration};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::{
    runtime::Handle,
    sync::Semaphore,
    time::{Instant, MissedTickBehavior, interval_at},
};

use super::DirectStep;
use crate::{
    client::owner::connection::Shared,
    model::{HandleId, actor_messages::DirectRoute},
    values::DirectConnection,
};

/// Each takes two descriptors. Further handles call through the server.
const MOST_CONNECTIONS: usize = 32;
/// A lost call or reply costs at most two of these.
const TICK: Duration = Duration::from_millis(100);

pub struct DirectConnections {
    open: Mutex<FxHashMap<HandleId, Arc<DirectConnection>>>,
    room: Semaphore,
    runtime: Handle,
}

impl Default for DirectConnections {
    /// It must be made within a tokio runtime.
    fn default() -> Self {
        Self { open: Mutex::default(), room: Semaphore::new(MOST_CONNECTIONS), runtime: Handle::current() }
    }
}

impl Shared {
    pub(in crate::client::owner) fn take_direct_step(self: &Arc<Self>, id: HandleId, step: DirectStep) {
        match step {
            DirectStep::Dial(route) => _ = self.direct.runtime.spawn(self.clone().keep_direct_connection(id, route)),
            DirectStep::Send(call) => {
                // A connection that has just closed has made the call fall back.
                let connection = self.direct.open.lock().get(&id).cloned();
                connection.inspect(|connection| connection.send(&call));
            }
        }
    }

    async fn keep_direct_connection(self: Arc<Self>, id: HandleId, route: Arc<DirectRoute>) {
        if let Err(error) = self.exchange_directly(id, route).await {
            tracing::debug!(%error, "an actor is called through the server");
        }
        self.direct.open.lock().remove(&id);
        self.change_handle(id, |handle| handle.shortcut().note_closed());
    }

    async fn exchange_directly(&self, id: HandleId, route: Arc<DirectRoute>) -> io::Result<()> {
        let _room = self.direct.room.try_acquire().map_err(io::Error::other)?;
        let store = self.values.get().cloned().ok_or(io::ErrorKind::Unsupported)?;
        let connection = Arc::new(tokio::task::spawn_blocking(move || store.connect_directly(&route, id)).await??);
        self.direct.open.lock().insert(id, connection.clone());
        self.change_handle(id, |handle| handle.shortcut().note_free());
        let mut ticks = interval_at(Instant::now() + TICK, TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                biased;
                reply = connection.receive() => {
                    let reply = reply?;
                    self.change_handle(id, |handle| handle.take_direct_reply(reply));
                }
                _ = ticks.tick() => {
                    self.change_handle(id, |handle| handle.shortcut().tick());
                    if self.change_handle(id, |handle| handle.shortcut().wants_connection()) != Some(true) {
                        return Ok(());
                    }
                }
            }
        }
    }
}
