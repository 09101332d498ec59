//! Pickles on their way between Rust and Python. Large ones are not copied.

use bytes::Bytes;
use pyo3::{IntoPyObjectExt, ffi, prelude::*, pybacked::PyBackedBytes, sync::PyOnceLock, types::PyBytes};

/// Smaller pickles are copied, which is cheaper than sharing a buffer between Rust and Python.
const COPIED_BYTES: usize = 64 << 10;
/// This constant is from `pybuffer.h`, which the stable ABI of 3.10 leaves out.
const PYBUF_READ: i32 = 0x100;

pub fn shared(bytes: PyBackedBytes) -> Bytes {
    if bytes.len() < COPIED_BYTES { Bytes::copy_from_slice(&bytes) } else { Bytes::from_owner(bytes) }
}

/// A pickle that reaches Python as `bytes` if it is small, and otherwise as a `LargePickle`, without a copy.
pub struct Pickle(pub Bytes);

/// A pickle that stays in Rust's memory. `loads` reads it without a copy.
#[pyclass(frozen, module = "billet._native")]
pub struct LargePickle(Bytes);

#[pymethods]
impl LargePickle {
    fn __len__(&self) -> usize {
        self.0.len()
    }

    fn __bytes__(&self) -> &[u8] {
        &self.0
    }

    fn startswith(&self, prefix: &[u8]) -> bool {
        self.0.starts_with(prefix)
    }
}

impl<'py> IntoPyObject<'py> for Pickle {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        match self.0.len() {
            ..COPIED_BYTES => Ok(PyBytes::new(py, &self.0).into_any()),
            _ => LargePickle(self.0).into_bound_py_any(py),
        }
    }
}

/// Calls `pickle.loads` on `bytes` or on a `LargePickle`.
#[pyfunction]
pub fn loads<'py>(pickled: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    static LOADS: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let py = pickled.py();
    let loads = LOADS.import(pickled.py(), "_pickle", "loads")?;
    let Ok(large) = pickled.cast::<LargePickle>() else { return loads.call1((pickled,)) };
    let LargePickle(data) = large.get();
    // SAFETY: the view is read-only and ends with this call, since the C unpickler copies all that it keeps.
    let view = unsafe {
        let view = ffi::PyMemoryView_FromMemory(data.as_ptr().cast_mut().cast(), data.len() as isize, PYBUF_READ);
        Bound::from_owned_ptr_or_err(py, view)?
    };
    loads.call1((view,))
}

/// Whether the pickle may name `__main__` or `__mp_main__`. Python's `in` is many times slower on a large pickle.
#[pyfunction]
pub fn mentions_main(pickled: &[u8]) -> bool {
    memchr::memmem::find(pickled, b"_main__").is_some()
}
