//! The quick way to pickle what most tasks take and return: a few numbers, strings and containers of those.

use pyo3::{
    prelude::*,
    sync::PyOnceLock,
    types::{PyBool, PyBytes, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple},
};

/// Each object counts as this many bytes, so that the check gives up early on a large container.
const OBJECT_BYTES: usize = 256;
const MOST_BYTES: usize = 32 << 10;

/// Returns `None` if the value is large, or has anything in it that may need more than plain `pickle`.
#[pyfunction]
pub fn dumps_if_simple<'py>(value: &Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, PyAny>>> {
    static DUMPS: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let dumps = || DUMPS.import(value.py(), "_pickle", "dumps")?.call1((value, 5));
    is_simple(value).then(dumps).transpose()
}

#[pyfunction]
pub fn is_simple(value: &Bound<PyAny>) -> bool {
    room_after(value, MOST_BYTES).is_some()
}

fn room_after(value: &Bound<PyAny>, room: usize) -> Option<usize> {
    let room = room.checked_sub(OBJECT_BYTES)?;
    if let Ok(tuple) = value.cast_exact::<PyTuple>() {
        tuple.iter_borrowed().try_fold(room, |room, item| room_after(&item, room))
    } else if value.is_exact_instance_of::<PyBytes>() || value.is_exact_instance_of::<PyString>() {
        room.checked_sub(value.len().ok()?)
    } else if let Ok(dict) = value.cast_exact::<PyDict>() {
        dict.iter().try_fold(room, |room, (key, item)| room_after(&item, room_after(&key, room)?))
    } else if let Ok(list) = value.cast_exact::<PyList>() {
        list.iter().try_fold(room, |room, item| room_after(&item, room))
    } else {
        let is_number = value.is_exact_instance_of::<PyInt>() || value.is_exact_instance_of::<PyFloat>();
        (is_number || value.is_none() || value.is_exact_instance_of::<PyBool>()).then_some(room)
    }
}
