//! A fork server is an interpreter that has done its imports and runs no task. Workers are forked from it, which takes a
//! tenth of the time that starting one does.
//!
//! This file has both ends of its socket. Each request is one packet, and each reply is one number. The workers are the
//! server's children, so it also reaps them for the agent.

use std::{
    ffi::{OsStr, OsString},
    io::{self, IoSlice, IoSliceMut},
    mem::MaybeUninit,
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::{ffi::OsStrExt, process::ExitStatusExt},
    },
    process::ExitStatus,
};

use rustix::{
    io::retry_on_intr,
    net::{
        RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
        recv, recvmsg, send, sendmsg,
    },
    process::{Pid, WaitOptions, setpgid, waitpid},
};

/// A worker with more variables than this is started in the ordinary way.
const REQUEST_BYTES: usize = 64 << 10;
const FORK: u8 = b'F';
const REAP: u8 = b'R';
/// The reply if there is no new process or no status. Other negative replies are error numbers.
const NONE: i32 = i32::MIN;

/// A variable without a value is to be removed.
pub type Variables = Vec<(OsString, Option<OsString>)>;

/// What a new worker must take over.
pub struct Inheritance {
    pub variables: Variables,
    /// Its socket, standard output and standard error.
    pub descriptors: [OwnedFd; 3],
}

/// Serves the agent, and returns only in a new worker, or with `None` once the agent is done. `fork` returns what the
/// system call does, or `None` if the server must not be used any more.
pub fn serve(socket: OwnedFd, mut fork: impl FnMut() -> io::Result<Option<i32>>) -> io::Result<Option<Inheritance>> {
    let mut buffer = vec![0; REQUEST_BYTES];
    // The first reply says that the server is ready.
    let mut reply: i32 = 0;
    loop {
        retry_on_intr(|| send(&socket, &reply.to_ne_bytes(), SendFlags::NOSIGNAL))?;
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let receive = || recvmsg(&socket, &mut [IoSliceMut::new(&mut buffer)], &mut control, RecvFlags::CMSG_CLOEXEC);
        let length = retry_on_intr(receive)?.bytes;
        let descriptors = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(descriptors) => descriptors.collect::<Vec<_>>().try_into().ok(),
            _ => None,
        });
        let outcome = match (&buffer[..length], descriptors) {
            ([], _) => return Ok(None),
            ([FORK, variables @ ..], Some(descriptors)) => match fork() {
                Ok(Some(0)) => {
                    setpgid(None, None)?;
                    return Ok(Some(Inheritance { variables: decode(variables), descriptors }));
                }
                // Both set the group, so that it exists whichever runs first.
                forked => {
                    forked.inspect(|pid| _ = pid.and_then(Pid::from_raw).map(|pid| setpgid(Some(pid), Some(pid))))
                }
            },
            (&[REAP, a, b, c, d], _) => waitpid(Pid::from_raw(i32::from_ne_bytes([a, b, c, d])), WaitOptions::NOHANG)
                .map(|ended| ended.map(|(_, status)| status.as_raw()))
                .map_err(io::Error::from),
            _ => Ok(None),
        };
        reply = outcome.map_or_else(|error| error.raw_os_error().map_or(NONE, |it| -it), |it| it.unwrap_or(NONE));
    }
}

fn decode(variables: &[u8]) -> Variables {
    let owned = |bytes| OsStr::from_bytes(bytes).to_owned();
    let variable = |entry| {
        let mut parts = <[u8]>::splitn(entry, 2, |byte| *byte == b'=').map(owned);
        Some((parts.next().filter(|name| !name.is_empty())?, parts.next()))
    };
    variables.split(|byte| *byte == 0).filter_map(variable).collect()
}

/// The agent's end. An error means that the server is broken. What the server itself reports is the inner result.
pub(crate) struct Client(pub OwnedFd);

impl Client {
    /// Takes the reply to the last request, or at first the word that the server is ready.
    pub fn reply(&self) -> io::Result<io::Result<Option<i32>>> {
        let mut number = [0; 4];
        if retry_on_intr(|| recv(&self.0, &mut number, RecvFlags::empty()))?.0 < number.len() {
            return Err(io::Error::other("its fork server has ended"));
        }
        Ok(match i32::from_ne_bytes(number) {
            NONE => Ok(None),
            error @ ..0 => Err(io::Error::from_raw_os_error(-error)),
            number => Ok(Some(number)),
        })
    }

    pub fn fork<'a>(
        &self,
        variables: impl Iterator<Item = (&'a OsStr, Option<&'a OsStr>)>,
        descriptors: [BorrowedFd; 3],
    ) -> io::Result<io::Result<Option<Pid>>> {
        let mut request = vec![FORK];
        for (name, value) in variables {
            request.extend(name.as_bytes());
            request.extend(value.into_iter().flat_map(|value| b"=".iter().chain(value.as_bytes())));
            request.push(0);
        }
        if request.len() > REQUEST_BYTES {
            return Ok(Ok(None));
        }
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&descriptors));
        retry_on_intr(|| sendmsg(self.0.as_fd(), &[IoSlice::new(&request)], &mut control, SendFlags::NOSIGNAL))?;
        Ok(self.reply()?.map(|pid| pid.and_then(Pid::from_raw)))
    }

    /// Returns the worker's status if it has ended. It is given only once.
    pub fn reap(&self, pid: Pid) -> io::Result<Option<ExitStatus>> {
        let request = [&[REAP][..], &pid.as_raw_nonzero().get().to_ne_bytes()].concat();
        retry_on_intr(|| send(&self.0, &request, SendFlags::NOSIGNAL))?;
        Ok(self.reply()??.map(ExitStatus::from_raw))
    }
}
