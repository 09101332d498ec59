//! Actors that are written in Rust, for a worker process or an embedded agent.

use std::{fmt::Display, io, net::Shutdown, os::unix::net::UnixStream};

use bytes::Bytes;

use super::{Flow, Step, Worker};
use crate::{
    model::{Arguments, FailureKind},
    values::Values,
    wire::api::to_worker,
};

/// An object that keeps its state between calls. They run one at a time.
pub trait Actor {
    /// An error fails only this call, and is also the answer to an unknown method.
    fn call(&mut self, request: &Request) -> anyhow::Result<Bytes>;

    /// This runs after the last call, if the actor is closed and not killed.
    fn close(&mut self) -> anyhow::Result<()> {
        Ok(())
    }
}

/// One call, as an [`Actor`] sees it.
pub struct Request<'a> {
    worker: &'a Worker,
    call: &'a to_worker::Call,
    arguments: Arguments,
}

impl Request<'_> {
    pub fn method(&self) -> &str {
        &self.call.method
    }

    pub fn payload(&self) -> &Bytes {
        &self.arguments.payload
    }

    /// The results of the futures that the call was spawned with.
    pub fn inputs(&self) -> &[Bytes] {
        &self.arguments.inputs
    }

    /// Sends an item, and waits while the caller is behind with reading. Returns false if it wants no more, or did not
    /// ask for a stream.
    pub fn send_item(&self, item: impl Into<Bytes>) -> io::Result<bool> {
        self.worker.send_item(self.call.id, item.into())?;
        Ok(self.worker.wait_for_room(self.call.id) == Flow::Open)
    }
}

/// Tells the agent that the member is gone, after a panic too. The worker's own thread would keep the socket open.
struct Disconnect<'a>(&'a Worker);

impl Drop for Disconnect<'_> {
    fn drop(&mut self) {
        _ = self.0.0.socket.shutdown(Shutdown::Both);
    }
}

/// Serves one member of an actor until the agent is done with it. A worker process has the socket as descriptor 3.
pub fn host<A: Actor, E: Display>(socket: UnixStream, construct: impl FnOnce(Bytes) -> Result<A, E>) -> io::Result<()> {
    let worker = &Worker::start_for_actors(socket)?;
    let _disconnect = Disconnect(worker);
    let Some(Step::Construct(to_worker::Construct { arguments, .. })) = worker.next()? else {
        return Err(io::Error::other("this worker hosts actors, and runs no tasks"));
    };
    let mut actor = match construct(arguments) {
        Ok(actor) => actor,
        Err(error) => return worker.fail_construction(Bytes::new(), format!("{error:#}")),
    };
    let values = worker.values()?;
    worker.constructed(true)?;
    while let Some(step) = worker.next()? {
        match step {
            Step::Call(call) => {
                let outcome = values.run(&call.payload, |arguments| {
                    let outcome = actor.call(&Request { worker, call: &call, arguments });
                    outcome.map_err(|error| FailureKind::Failed.because(format!("{error:#}")))
                });
                match outcome {
                    Ok(value) => worker.finish_call(call.id, value, None)?,
                    Err((failure, value)) => worker.finish_call(call.id, value, Some(failure.message))?,
                }
            }
            Step::Close => worker.finish(Bytes::new(), actor.close().err().map(|error| format!("{error:#}")))?,
            _ => {}
        }
    }
    Ok(())
}
