//! Errors and small values between Rust and Python.

use std::time::Duration;

use billet::{ErrorKind, model::limits};
use pyo3::{exceptions::PyValueError, prelude::*};

pyo3::import_exception!(billet._errors, Error);

pub fn exception(error: billet::Error) -> PyErr {
    match error.kind {
        ErrorKind::Invalid => PyValueError::new_err(error.message),
        kind => Error::new_err((error.message, format!("{kind:?}"))),
    }
}

/// Reads a value that is given as text, as the command would.
pub fn parse<T: std::str::FromStr<Err = billet::Error>>(text: &str) -> PyResult<T> {
    text.parse().map_err(exception)
}

pub fn seconds(seconds: f64) -> PyResult<Duration> {
    match seconds {
        0.0.. => Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX).min(limits::LONGEST_DURATION)),
        _ => Err(PyValueError::new_err(format!("{seconds} is not a number of seconds"))),
    }
}
