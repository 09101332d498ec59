//! Listening sockets, and the connections that they accept.
//!
//! A health probe that shared a Tokio runtime with thousands of busy streams would wait behind them all. So a
//! connection starts on the runtime that accepts it, and moves to the busy runtime, which serves those streams, with
//! its first call that carries a token. tonic's own transport cannot do that, which is why this uses hyper directly.

use std::{convert::Infallible, sync::Arc, time::Duration};

use anyhow::Context;
use futures_util::TryFutureExt;
use http::{Method, Request, Response, header::AUTHORIZATION};
use hyper::{body::Incoming, service::service_fn};
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    server::conn::auto::Builder,
};
use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpSocket, TcpStream},
    runtime::Handle,
    time::timeout,
};
use tokio_rustls::TlsAcceptor;
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tonic::body::Body;
use tower::{Service, ServiceExt};

use super::{
    accepted::{Accepted, PING_INTERVAL},
    connection_runtime::ConnectionRuntime,
    deadline, frames, tls,
};
use crate::{
    model::{Address, limits},
    wire::status,
};

/// The listen queue is long, since thousands of agents reconnect at once after a restart.
const BACKLOG: u32 = 16_384;
/// How long clients get to hang up by themselves at shutdown.
const SHUTDOWN_GRACE: Duration = Duration::from_millis(500);

pub trait Routing:
    Service<Request<Body>, Response = Response<Body>, Error = Infallible, Future: Send> + Clone + Send + Sync + 'static
{
}

impl<S> Routing for S where
    S: Service<Request<Body>, Response = Response<Body>, Error = Infallible, Future: Send>
        + Clone
        + Send
        + Sync
        + 'static
{
}

/// A listening socket that is not yet registered with a Tokio runtime.
pub struct Listener {
    socket: std::net::TcpListener,
    pub address: std::net::SocketAddr,
    pub control: Arc<ListenerControl>,
}

/// Changes a listener while it serves.
pub struct ListenerControl {
    tls: Mutex<Option<TlsAcceptor>>,
    /// Cancelling this closes the present connections.
    connections: Mutex<Option<CancellationToken>>,
}

impl ListenerControl {
    /// It does nothing to a plaintext listener.
    pub fn replace_tls(&self, acceptor: TlsAcceptor) {
        if let Some(present) = &mut *self.tls.lock() {
            *present = acceptor;
        }
    }

    pub fn close_connections(&self) {
        self.connections.lock().take().inspect(CancellationToken::cancel);
    }
}

impl Listener {
    pub async fn bind(address: &Address, tls: Option<TlsAcceptor>) -> anyhow::Result<Self> {
        let bind = async {
            let mut targets = tokio::net::lookup_host((address.host.as_str(), address.port)).await?;
            let target = targets.next().context("it has no IP address")?;
            let socket = if target.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            socket.set_reuseaddr(true)?;
            socket.bind(target)?;
            let socket = socket.listen(BACKLOG)?.into_std()?;
            let control = Arc::new(ListenerControl { tls: Mutex::new(tls), connections: Mutex::default() });
            anyhow::Ok(Self { address: socket.local_addr()?, socket, control })
        };
        bind.await.with_context(|| format!("cannot listen on {address}"))
    }

    /// Serves on the present runtime until `closing` is cancelled and the connections have ended.
    pub async fn serve(self, service: impl Routing, busy: Handle, closing: CancellationToken) -> std::io::Result<()> {
        let listener = tokio::net::TcpListener::from_std(self.socket)?;
        let connections = TaskTracker::new();
        while let Some(accepted) = closing.run_until_cancelled(listener.accept()).await {
            match accepted {
                Ok((stream, _)) => {
                    let runtime = ConnectionRuntime::new(busy.clone());
                    let tls = self.control.tls.lock().clone();
                    let closing =
                        self.control.connections.lock().get_or_insert_with(|| closing.child_token()).child_token();
                    connections.spawn(greet(stream, tls, service.clone(), runtime, closing));
                }
                Err(error) => {
                    // The process is probably out of descriptors. Trying again at once would spin.
                    tracing::warn!(%error, "cannot accept a connection");
                    tokio::time::sleep(Duration::from_millis(200)).await;
                }
            }
        }
        drop(listener);
        connections.close();
        // This waits longer than the connections' grace period. Those that have moved to the busy runtime still have
        // timers on this one.
        _ = timeout(SHUTDOWN_GRACE + SHUTDOWN_GRACE / 2, connections.wait()).await;
        Ok(())
    }
}

async fn greet(
    stream: TcpStream,
    tls: Option<TlsAcceptor>,
    service: impl Routing,
    runtime: ConnectionRuntime,
    closing: CancellationToken,
) {
    // This fails only for a connection that is gone already.
    _ = stream.set_nodelay(true);
    let stream = Accepted::new(stream, runtime.clone());
    match tls {
        None => converse(stream, service, runtime, closing).await,
        Some(acceptor) if let Some(stream) = tls::shake_hands(&acceptor, stream).await => {
            converse(stream, service, runtime, closing).await;
        }
        Some(_) => {}
    }
}

async fn converse(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    service: impl Routing,
    runtime: ConnectionRuntime,
    closing: CancellationToken,
) {
    let builder = settings(runtime.clone());
    let mover = runtime.clone();
    // This runs before the call is given to a runtime.
    let service = service_fn(move |request: Request<Incoming>| {
        if request.method() == Method::POST && request.headers().contains_key(AUTHORIZATION) {
            mover.move_to_busy_runtime();
        }
        let deadline = deadline::of(request.headers());
        deadline::enforce(deadline, service.clone().oneshot(request.map(Body::new))).map_ok(status::explain_oversized)
    });
    let connection = builder.serve_connection(TokioIo::new(stream), service).into_owned();
    runtime
        .run(async move {
            let mut connection = std::pin::pin!(connection);
            if closing.run_until_cancelled(&mut connection).await.is_none() {
                connection.as_mut().graceful_shutdown();
                _ = timeout(SHUTDOWN_GRACE, connection).await;
            }
        })
        .await;
}

/// Configures HTTP/2 for gRPC, and HTTP/1 for the status page and the metrics.
fn settings(runtime: ConnectionRuntime) -> Builder<ConnectionRuntime> {
    let mut builder = Builder::new(runtime);
    builder.http1().timer(TokioTimer::new());
    builder
        .http2()
        .timer(TokioTimer::new())
        .initial_stream_window_size(frames::STREAM_WINDOW_BYTES)
        .initial_connection_window_size(frames::CONNECTION_WINDOW_BYTES)
        .max_frame_size(frames::HTTP_FRAME_BYTES)
        .max_concurrent_streams(limits::CALLS_PER_CONNECTION)
        // Resets have no limit, since h2 counts them over a connection's whole life. A standby's connection to the
        // leader carries the calls of all its clients for months.
        .max_local_error_reset_streams(None)
        .keep_alive_interval(PING_INTERVAL)
        // A burst of cancelled calls is normal, and must not close the connection.
        .max_pending_accept_reset_streams(limits::CALLS_PER_CONNECTION as usize);
    builder
}
