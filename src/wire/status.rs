//! Errors to and from gRPC status.

use std::{collections::HashMap, error::Error as _};

use http::Response;
use tonic::{Code, Status, body::Body};
use tonic_types::{ErrorDetails, StatusExt};

use crate::model::{Error, ErrorKind, PROTOCOL_REVISION, Result, VERSION, shorten};

const DOMAIN: &str = "billet";
/// Messages are cut to this length. Each is sent percent-encoded and again in the details, and some clients refuse over
/// 8 KiB of metadata.
const MESSAGE_BYTES: usize = 1200;

/// A status that has no reason becomes the first kind here with its code.
const KINDS: [(ErrorKind, Code, &str); 12] = [
    (ErrorKind::Invalid, Code::InvalidArgument, "INVALID"),
    (ErrorKind::NotFound, Code::NotFound, "NOT_FOUND"),
    (ErrorKind::ShapeMismatch, Code::AlreadyExists, "SHAPE_MISMATCH"),
    (ErrorKind::Incompatible, Code::FailedPrecondition, "INCOMPATIBLE"),
    (ErrorKind::GroupRemoved, Code::FailedPrecondition, "GROUP_REMOVED"),
    (ErrorKind::Infeasible, Code::FailedPrecondition, "INFEASIBLE"),
    (ErrorKind::OwnerEnded, Code::FailedPrecondition, "OWNER_ENDED"),
    (ErrorKind::OutputMissing, Code::FailedPrecondition, "OUTPUT_MISSING"),
    (ErrorKind::Exhausted, Code::ResourceExhausted, "EXHAUSTED"),
    (ErrorKind::Unauthenticated, Code::Unauthenticated, "UNAUTHENTICATED"),
    (ErrorKind::Unavailable, Code::Unavailable, "UNAVAILABLE"),
    (ErrorKind::Other, Code::Internal, "OTHER"),
];

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        let (_, code, reason) = KINDS.into_iter().find(|(kind, ..)| *kind == error.kind).expect("every kind is listed");
        let details = ErrorDetails::with_error_info(reason, DOMAIN, HashMap::new());
        Self::with_error_details(code, shorten(&error.message, MESSAGE_BYTES), details)
    }
}

/// Adds an `ErrorInfo` to tonic's refusal of an oversized request, which tonic makes before any service sees it.
pub fn explain_oversized(response: Response<Body>) -> Response<Body> {
    let Some(status) = Status::from_header_map(response.headers()).filter(|status| status.code() == Code::OutOfRange)
    else {
        return response;
    };
    let details = ErrorDetails::with_error_info("INVALID", DOMAIN, HashMap::new());
    Status::with_error_details(Code::OutOfRange, status.message(), details).into_http()
}

impl From<Status> for Error {
    fn from(status: Status) -> Self {
        let reason = status.get_details_error_info().map(|info| info.reason);
        if reason.is_none() && is_transient(&status) {
            let cause = status.source().map_or(status.message().to_owned(), root_cause);
            return ErrorKind::Unavailable.because(format!("the connection failed: {cause}"));
        }
        if status.code() == Code::Unimplemented {
            return ErrorKind::Other.because("the server does not have this call; is it an older release?");
        }
        let by_reason = KINDS.iter().find(|(.., name)| Some(*name) == reason.as_deref());
        let known = by_reason.or_else(|| KINDS.iter().find(|(_, code, _)| *code == status.code()));
        known.map_or(ErrorKind::Other, |(kind, ..)| *kind).because(status.message())
    }
}

/// Whether the connection and not the call is at fault. A lost connection shows as any of several codes.
pub fn is_transient(status: &Status) -> bool {
    status.source().is_some()
        || matches!(status.code(), Code::Unavailable | Code::Unknown | Code::Cancelled | Code::Internal)
}

/// The innermost error, which is the one that names the cause.
pub fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |&error| error.source()).last().unwrap_or(error).to_string()
}

/// Refuses a server or an agent that would ignore parts of a job, such as its packages, and so give wrong results.
pub fn check_release(peer: &str, version: &str) -> Result<()> {
    const OLDEST: semver::Version = semver::Version::new(0, 2, 0);
    if version.parse().is_ok_and(|version: semver::Version| version >= OLDEST) {
        return Ok(());
    }
    Err(ErrorKind::Incompatible.because(format!("{peer} is of a release before {OLDEST}; upgrade it to {VERSION}")))
}

/// Refuses a peer that speaks another revision of the protocol.
pub fn check_revision(peer: &str, revision: u32) -> Result<()> {
    if revision == PROTOCOL_REVISION {
        return Ok(());
    }
    Err(ErrorKind::Incompatible.because(format!(
        "{peer} speaks protocol revision {revision}, and this Billet {VERSION} speaks revision {PROTOCOL_REVISION}; \
         upgrade the older one"
    )))
}
