//! The owner on whose behalf the server makes unary calls to actors. It is an ordinary one, connected without a socket.

use std::{
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use super::{
    driver::{Driver, Handle},
    peers::Mailbox,
    peers::stepped_down,
    streams::Peer,
};
use crate::{
    client::owner::connection::{Lifetime, Shared},
    model::{OwnerId, Result, messages::FromOwner},
    transport::session::Session,
    wire::values::random_id,
};

/// The owner stays this long after its last call, since each new one costs a write to the store.
const LINGER: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct LocalOwner(Mutex<Weak<Lifetime>>);

impl LocalOwner {
    /// Returns the owner. A new one is connected if the last has ended.
    pub fn get(&self, handle: Handle, heartbeat: Duration) -> Arc<Lifetime> {
        let mut current = self.0.lock();
        if let Some(owner) = current.upgrade().filter(|owner| owner.0.update(|locked| locked.end.is_none())) {
            return owner;
        }
        let id = OwnerId(random_id());
        let owner = Shared::new(id, None);
        let lifetime = Arc::new(Lifetime(owner.clone()));
        *current = Arc::downgrade(&lifetime);
        let kept = lifetime.clone();
        tokio::spawn(async move {
            let outcome = exchange(id, &owner, kept, handle, heartbeat).await;
            owner.finish(outcome.err().unwrap_or_else(stepped_down));
        });
        lifetime
    }
}

/// Passes messages between the owner and the loop until either ends.
async fn exchange(
    id: OwnerId,
    owner: &Shared,
    lifetime: Arc<Lifetime>,
    handle: Handle,
    heartbeat: Duration,
) -> Result<()> {
    let mailbox = Mailbox::new();
    let mut lifetime = Some(lifetime);
    let mut last_active = Instant::now();
    owner.update(|locked| locked.state.connect());
    loop {
        let (mut messages, own) = (owner.take_outgoing(), mailbox.clone());
        let deliver = move |driver: &mut Driver| {
            if let Some(hello) = messages.pop_if(|message| matches!(message, FromOwner::Hello(_)))
                && OwnerId::connect(driver, hello).is_ok()
            {
                driver.owners.connect(id, own);
            }
            id.receive(driver, messages);
        };
        handle.tell(deliver).await?;
        tokio::select! {
            () = owner.wake().notified() => last_active = Instant::now(),
            () = mailbox.wake.notified() => {}
            () = tokio::time::sleep(heartbeat) => {}
        }
        // The owner says goodbye once the calls in progress have dropped their references too.
        lifetime.take_if(|_| last_active.elapsed() >= LINGER);
        let (incoming, is_open) = mailbox.take();
        if !owner.receive(incoming) || !is_open {
            return Ok(());
        }
    }
}
