//! An accepted socket. It follows its connection from one Tokio runtime to another (see `connection_runtime`). It is
//! closed if its peer sends nothing at first, or for a long time later, so that silent peers cannot use up the
//! descriptors.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
    runtime::Handle,
    time::{Instant, Sleep, sleep},
};

use super::connection_runtime::ConnectionRuntime;

pub const PING_INTERVAL: Duration = Duration::from_secs(60);
const FIRST_BYTE_TIMEOUT: Duration = Duration::from_secs(10);
/// A live HTTP/2 peer is never silent for this long, since it answers pings.
const LONGEST_SILENCE: Duration = PING_INTERVAL.saturating_mul(2);

pub struct Accepted {
    /// This is `None` only if moving the socket to another runtime has failed.
    stream: Option<TcpStream>,
    /// This is cleared once the socket has moved to the busy runtime.
    runtime: Option<ConnectionRuntime>,
    next_look: Pin<Box<Sleep>>,
    /// Whether anything was read since the timer last fired. Noting this is cheaper than resetting the timer for each
    /// read.
    has_spoken: bool,
}

impl Accepted {
    pub fn new(stream: TcpStream, runtime: ConnectionRuntime) -> Self {
        Self {
            stream: Some(stream),
            runtime: Some(runtime),
            next_look: Box::pin(sleep(FIRST_BYTE_TIMEOUT)),
            has_spoken: false,
        }
    }

    fn stream(&mut self) -> io::Result<Pin<&mut TcpStream>> {
        if let Some(runtime) = self.runtime.take_if(|runtime| runtime.moved_to().is_some()) {
            let _entered = runtime.moved_to().map(Handle::enter);
            self.stream = self.stream.take().map(|stream| TcpStream::from_std(stream.into_std()?)).transpose()?;
        }
        self.stream.as_mut().map(Pin::new).ok_or_else(|| io::ErrorKind::NotConnected.into())
    }
}

impl AsyncRead for Accepted {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        if let Poll::Ready(outcome) = self.stream()?.poll_read(context, buffer) {
            self.has_spoken = true;
            return Poll::Ready(outcome);
        }
        loop {
            ready!(self.next_look.as_mut().poll(context));
            // The socket is checked for unread data first, since after SIGSTOP the timer may fire before epoll does.
            if !std::mem::take(&mut self.has_spoken) && rustix::io::ioctl_fionread(&*self.stream()?)? == 0 {
                return Poll::Ready(Err(io::ErrorKind::TimedOut.into()));
            }
            self.next_look.as_mut().reset(Instant::now() + LONGEST_SILENCE);
        }
    }
}

impl AsyncWrite for Accepted {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, data: &[u8]) -> Poll<io::Result<usize>> {
        self.stream()?.poll_write(context, data)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        data: &[io::IoSlice],
    ) -> Poll<io::Result<usize>> {
        self.stream()?.poll_write_vectored(context, data)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        self.stream()?.poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        self.stream()?.poll_shutdown(context)
    }
}
