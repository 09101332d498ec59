//! Listening sockets, and the HTTP/2 settings that differ from tonic's defaults.

use std::{io, time::Duration};

use anyhow::Context;
use futures_util::Stream;
use tokio::net::{TcpListener, TcpSocket};
use tonic::transport::Server;

use super::{accepted::Accepted, link};
use crate::model::Address;

pub(super) const PING_INTERVAL: Duration = Duration::from_secs(60);

/// Thousands of agents reconnect at once after a restart.
const BACKLOG: u32 = 16_384;

pub fn transport() -> Server {
    Server::builder()
        // For the status page and the metrics.
        .accept_http1(true)
        .initial_stream_window_size(link::STREAM_WINDOW_BYTES)
        .initial_connection_window_size(link::CONNECTION_WINDOW_BYTES)
        .max_frame_size(link::HTTP_FRAME_BYTES)
        .max_concurrent_streams(16_384)
        .http2_keepalive_interval(Some(PING_INTERVAL))
        // A burst of cancelled calls is no attack, and must not cost the connection.
        .http2_max_pending_accept_reset_streams(Some(16_384))
        .http2_max_local_error_reset_streams(Some(1024))
}

pub async fn bind(address: &Address) -> anyhow::Result<TcpListener> {
    let bind = async {
        let target = tokio::net::lookup_host((address.host.as_str(), address.port))
            .await?
            .next()
            .context("it has no IP address")?;
        let socket = if target.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(target)?;
        anyhow::Ok(socket.listen(BACKLOG)?)
    };
    bind.await.with_context(|| format!("cannot listen on {address}"))
}

pub fn incoming(listener: TcpListener) -> impl Stream<Item = io::Result<Accepted>> {
    async_stream::stream! {
        loop {
            match listener.accept().await {
                Ok((stream, _)) => yield stream.set_nodelay(true).map(|()| Accepted::new(stream)),
                Err(error) => {
                    // Out of descriptors, most likely. Trying again at once would spin.
                    tracing::warn!(%error, "cannot accept a connection");
                    tokio::time::sleep(Duration::from_millis(200)).await;
                }
            }
        }
    }
}
