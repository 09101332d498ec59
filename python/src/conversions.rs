//! Errors and small values between Rust and Python.

use std::{collections::BTreeMap, time::Duration};

use billet::{
    ErrorKind, Grace, Resources,
    model::{FailureKind, limits},
};
use pyo3::{exceptions::PyValueError, prelude::*};

pyo3::import_exception!(billet._errors, Error);

pub fn exception(error: billet::Error) -> PyErr {
    match error.kind {
        ErrorKind::Invalid => PyValueError::new_err(error.message),
        kind => Error::new_err((error.message, error_name(kind))),
    }
}

/// `Error.kind` in Python. Programs compare with these names, so they must never change.
fn error_name(kind: ErrorKind) -> &'static str {
    match kind {
        ErrorKind::Invalid => "Invalid",
        ErrorKind::NotFound => "NotFound",
        ErrorKind::ShapeMismatch => "ShapeMismatch",
        ErrorKind::GroupRemoved => "GroupRemoved",
        ErrorKind::Infeasible => "Infeasible",
        ErrorKind::OwnerEnded => "OwnerEnded",
        ErrorKind::OutputMissing => "OutputMissing",
        ErrorKind::Exhausted => "Exhausted",
        ErrorKind::Unauthenticated => "Unauthenticated",
        ErrorKind::Incompatible => "Incompatible",
        ErrorKind::Unavailable => "Unavailable",
        ErrorKind::Other => "Other",
    }
}

/// `TaskError.kind` in Python. These must never change either.
pub fn failure_name(kind: FailureKind) -> &'static str {
    match kind {
        FailureKind::Failed => "Failed",
        FailureKind::Crashed => "Crashed",
        FailureKind::TimedOut => "TimedOut",
        FailureKind::Cancelled => "Cancelled",
        FailureKind::GroupRemoved => "GroupRemoved",
        FailureKind::NodeLost => "NodeLost",
        FailureKind::CannotStart => "CannotStart",
        FailureKind::Refused => "Refused",
        FailureKind::ActorEnded => "ActorEnded",
        FailureKind::ValueLost => "ValueLost",
        FailureKind::OutOfMemory => "OutOfMemory",
        FailureKind::Preempted => "Preempted",
    }
}

/// Reads a value that is given as text, as the command would.
pub fn parse<T: std::str::FromStr<Err = billet::Error>>(text: &str) -> PyResult<T> {
    text.parse().map_err(exception)
}

pub fn amounts(given: BTreeMap<String, f64>) -> PyResult<Resources> {
    Resources::new(given).map_err(exception)
}

/// Returns `None` for work that is not preemptible.
pub fn grace(is_preemptible: bool, given: Option<f64>) -> PyResult<Option<Grace>> {
    let grace = given.map(seconds).transpose()?.map(Grace);
    Ok(is_preemptible.then(|| grace.unwrap_or_default()))
}

pub fn seconds(seconds: f64) -> PyResult<Duration> {
    match seconds {
        0.0.. => Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX).min(limits::LONGEST_DURATION)),
        _ => Err(PyValueError::new_err(format!("{seconds} is not a number of seconds"))),
    }
}
