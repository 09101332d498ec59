//! The error that calls return: a kind for programs and a sentence for people.

/// Why a call failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// The request is malformed or past a limit.
    Invalid,
    NotFound,
    /// The name belongs to a group or an actor of another shape.
    ShapeMismatch,
    GroupRemoved,
    /// The group or the job can never fit.
    Infeasible,
    /// The owner has ended, or was declared lost.
    OwnerEnded,
    /// The node that keeps the output is away, or no longer has it.
    OutputMissing,
    /// A budget of the server is spent.
    Exhausted,
    /// The token is missing or wrong, or the server could not prove that it knows it.
    Unauthenticated,
    /// The peer speaks another revision of the protocol, or is not the release asked for.
    Incompatible,
    /// The server cannot be reached or cannot take calls just now.
    Unavailable,
    /// Anything else.
    Other,
}

impl ErrorKind {
    /// An error of this kind.
    pub fn because(self, message: impl Into<String>) -> Error {
        Error { kind: self, message: message.into() }
    }
}

/// A failed call.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub kind: ErrorKind,
    pub message: String,
}

impl Error {
    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        ErrorKind::Invalid.because(message)
    }

    /// Says which part of a request the error is about.
    pub(crate) fn within(self, part: impl std::fmt::Display) -> Self {
        self.kind.because(format!("{part}: {}", self.message))
    }
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The start of a text that may be too long to show whole.
pub fn shorten(text: &str, bytes: usize) -> String {
    match text.floor_char_boundary(bytes) {
        end if end == text.len() => text.to_owned(),
        end => format!("{}…", &text[..end]),
    }
}

pub(super) const AFTER_PRINTING: &str = ", after printing: ";

/// The end of a process's standard error, to add to the message of a failure whose output nobody will see.
pub(crate) fn after_printing(stderr: &[u8]) -> String {
    let end = String::from_utf8_lossy(&stderr[stderr.len().saturating_sub(500)..]);
    if end.trim().is_empty() { String::new() } else { format!("{AFTER_PRINTING}{}", end.trim()) }
}
