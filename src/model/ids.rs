//! Ids: numbers inside, and `kind-hex` in text.

use std::{fmt, hash::Hash, num::NonZeroU64, str::FromStr};

use super::{Error, shorten};

/// Any of the ids here.
pub trait Id: Copy + Ord + Hash + fmt::Display + FromStr<Err = Error> {
    /// The word that it starts with.
    const KIND: &str;
}

macro_rules! id {
    ($(#[$doc:meta])* $name:ident, $kind:literal) => {
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(pub u64);

        impl $name {
            /// `None` for 0, which stands for no id on the wire.
            pub fn new(number: u64) -> Option<Self> {
                NonZeroU64::new(number).map(|number| Self(number.get()))
            }
        }

        impl Id for $name {
            const KIND: &str = $kind;
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
                write!(f, concat!($kind, "-{:016x}"), self.0)
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
                fmt::Display::fmt(self, f)
            }
        }

        impl FromStr for $name {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self, Error> {
                parse($kind, text).map(Self)
            }
        }
    };
}

fn parse(kind: &str, text: &str) -> Result<u64, Error> {
    text.strip_prefix(kind)
        .and_then(|rest| rest.strip_prefix('-'))
        .filter(|digits| digits.len() == 16)
        .and_then(|digits| u64::from_str_radix(digits, 16).ok())
        .ok_or_else(|| {
            Error::invalid(format!("{:?} is not an id of the form {kind}-0123456789abcdef", shorten(text, 100)))
        })
}

id!(
    /// It stays the same for as long as the store does.
    ClusterId,
    "cluster"
);
id!(
    /// The agent chooses a new one each time that it starts.
    NodeId,
    "node"
);
id!(
    /// An agent's data directory, which outlives its nodes.
    DirectoryId,
    "directory"
);
id!(
    /// The client chooses it.
    OwnerId,
    "owner"
);
id!(
    /// Each group gets a higher one than the last, across restarts too.
    GroupId,
    "group"
);
id!(
    /// The owner chooses it, or the server for a detached job.
    JobId,
    "job"
);
id!(
    /// Each lease gets a higher one than the last, across restarts too.
    LeaseId,
    "lease"
);
id!(
    /// Each actor gets a higher one than the last, across restarts too.
    ActorId,
    "actor"
);

id!(
    /// The value store in which it is made chooses it.
    ValueId,
    "value"
);

/// One owner's calls to one actor. The owner chooses the id, and reports have it in place of a job's.
pub type HandleId = JobId;
