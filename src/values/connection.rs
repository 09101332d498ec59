//! A connection to a value store: a local socket that passes descriptors, or TCP with or without TLS.
//!
//! Both ends first prove that they know the store's key, without sending it. So a stranger can neither read a value nor
//! pose as a store and supply one.

use std::{
    fs::File,
    io::{self, IoSlice, IoSliceMut, Read, Write},
    mem::MaybeUninit,
    net::TcpStream,
    os::{
        fd::{AsFd, BorrowedFd},
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixStream},
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use prost::Message;
use ring::hmac;
use rustix::{
    io::retry_on_intr,
    net::{
        RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
        recvmsg, sendmsg,
    },
};

use tokio_rustls::rustls::StreamOwned;

use crate::{model::StoreKey, wire::values::random};

/// A peer that neither sends nor takes a byte for this long is given up.
pub const STALL_TIMEOUT: Duration = Duration::from_secs(10);
/// Requests and replies are tiny. Only an error's text takes more than a few bytes.
pub const MESSAGE_BYTES: usize = 64 << 10;

pub trait Stream: Read + Write + Send {}

impl<S: Read + Write + Send> Stream for S {}

pub trait TlsStream: Stream {
    fn socket(&self) -> &TcpStream;
}

impl<Side> TlsStream for StreamOwned<Side, TcpStream>
where
    Self: Stream,
{
    fn socket(&self) -> &TcpStream {
        &self.sock
    }
}

pub enum Connection {
    Local(UnixStream),
    Plain(TcpStream),
    Tls(Box<dyn TlsStream>),
}

fn sign(key: StoreKey, purpose: &str, nonces: &[u8]) -> hmac::Tag {
    hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key.0), &[purpose.as_bytes(), nonces].concat())
}

/// The store's local socket. It is abstract, so it leaves no file, and only the same network namespace can reach it.
pub fn local_address(key: StoreKey) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("billet-values-{}", hex::encode(&sign(key, "name", &[]).as_ref()[..8])))
}

impl Read for Connection {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.stream().read(buffer)
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Local(socket) => socket.as_fd(),
            Self::Plain(socket) => socket.as_fd(),
            Self::Tls(stream) => stream.socket().as_fd(),
        }
    }
}

/// Starts a thread that may send values. `sendfile` raises SIGPIPE if the peer has gone, and a program that does not
/// ignore that signal would end.
#[expect(unsafe_code, reason = "the standard library cannot block a signal")]
pub fn spawn_thread<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> io::Result<JoinHandle<T>> {
    thread::Builder::new().name("values".into()).spawn(|| {
        // SAFETY: all zeros is the empty set, and the calls change only that set and this thread's mask.
        unsafe {
            let mut signals = std::mem::zeroed();
            libc::sigaddset(&mut signals, libc::SIGPIPE);
            libc::pthread_sigmask(libc::SIG_BLOCK, &signals, std::ptr::null_mut());
        }
        work()
    })
}

pub fn configure(socket: &TcpStream) -> io::Result<()> {
    socket.set_nodelay(true)?;
    socket.set_read_timeout(Some(STALL_TIMEOUT))?;
    socket.set_write_timeout(Some(STALL_TIMEOUT))
}

impl Connection {
    fn stream(&mut self) -> &mut dyn Stream {
        match self {
            Self::Local(socket) => socket,
            Self::Plain(socket) => socket,
            Self::Tls(stream) => stream,
        }
    }

    pub fn write(&mut self, data: &[u8]) -> io::Result<()> {
        self.stream().write_all(data)?;
        self.stream().flush()
    }

    fn next_bytes<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.stream().read_exact(&mut bytes).map(|()| bytes)
    }

    fn expect(&mut self, proof: hmac::Tag) -> io::Result<()> {
        let given = self.next_bytes::<32>()?;
        match subtle::ConstantTimeEq::ct_eq(&given[..], proof.as_ref()).into() {
            true => Ok(()),
            false => Err(io::Error::other("the other end does not know the value store's key")),
        }
    }

    /// The dialling end of the proof.
    pub fn greet(mut self, key: StoreKey) -> io::Result<Self> {
        let ours = random::<16>();
        self.write(&ours)?;
        let nonces = [ours, self.next_bytes()?].concat();
        self.expect(sign(key, "listener", &nonces))?;
        self.write(sign(key, "dialer", &nonces).as_ref())?;
        Ok(self)
    }

    /// The listening end of the proof.
    pub fn admit(mut self, key: StoreKey) -> io::Result<Self> {
        let ours = random::<16>();
        let nonces = [self.next_bytes()?, ours].concat();
        self.write(&[&ours, sign(key, "listener", &nonces).as_ref()].concat())?;
        self.expect(sign(key, "dialer", &nonces))?;
        Ok(self)
    }

    /// Only a local connection takes `memory` along.
    pub fn send(&mut self, message: &impl Message, memory: Option<&File>) -> io::Result<()> {
        let frame = [&(message.encoded_len() as u32).to_be_bytes()[..], &message.encode_to_vec()].concat();
        let (Self::Local(socket), Some(memory)) = (&*self, memory) else { return self.write(&frame) };
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let descriptors = [memory.as_fd()];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&descriptors));
        let sent = retry_on_intr(|| sendmsg(socket, &[IoSlice::new(&frame)], &mut control, SendFlags::NOSIGNAL))?;
        self.write(&frame[sent..])
    }

    pub fn receive<M: Message + Default>(&mut self) -> io::Result<(M, Option<File>)> {
        let mut length = [0; 4];
        let (read, memory) = match self {
            Self::Local(socket) => receive_with_descriptor(socket, &mut length)?,
            Self::Plain(_) | Self::Tls(_) => (0, None),
        };
        self.stream().read_exact(&mut length[read..])?;
        let length = u32::from_be_bytes(length) as usize;
        if length > MESSAGE_BYTES {
            return Err(io::Error::other("a message to or from a value store is too long"));
        }
        let mut frame = vec![0; length];
        self.stream().read_exact(&mut frame)?;
        Ok((M::decode(&frame[..])?, memory))
    }
}

fn receive_with_descriptor(socket: &UnixStream, buffer: &mut [u8]) -> io::Result<(usize, Option<File>)> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let received =
        retry_on_intr(|| recvmsg(socket, &mut [IoSliceMut::new(buffer)], &mut control, RecvFlags::CMSG_CLOEXEC))?;
    let descriptor = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    // The kernel drops a descriptor that this process has no room for.
    if received.flags.contains(rustix::net::ReturnFlags::CTRUNC) {
        return Err(rustix::io::Errno::MFILE.into());
    }
    Ok((received.bytes, descriptor.map(File::from)))
}
