//! Pickles on their way between Rust and Python. Large ones are not copied.

use std::cell::RefCell;

use billet::{
    client::Data,
    model::{Arguments, ValueRef},
};
use bytes::Bytes;
use pyo3::{
    IntoPyObjectExt,
    exceptions::PyIndexError,
    ffi,
    prelude::*,
    pybacked::PyBackedBytes,
    sync::PyOnceLock,
    types::{IntoPyDict, PyBytes},
};

use crate::{layout, worker};

/// Smaller pickles are copied, which is cheaper than sharing a buffer between Rust and Python.
const COPIED_BYTES: usize = 64 << 10;
/// This constant is from `pybuffer.h`, which the stable ABI of 3.10 leaves out.
const PYBUF_READ: i32 = 0x100;

thread_local! {
    /// The inputs of the task whose arguments this thread is unpickling.
    static INPUTS: RefCell<Vec<Bytes>> = RefCell::default();
}

pub fn shared(bytes: PyBackedBytes) -> Bytes {
    if bytes.len() < COPIED_BYTES { Bytes::copy_from_slice(&bytes) } else { Bytes::from_owner(bytes) }
}

/// A pickle that reaches Python as `bytes` if it is small, and otherwise as a `LargePickle`, without a copy.
pub struct Pickle(pub Data);

impl From<Bytes> for Pickle {
    fn from(bytes: Bytes) -> Self {
        Self(Data::Inline(bytes))
    }
}

impl From<Data> for Pickle {
    fn from(data: Data) -> Self {
        Self(data)
    }
}

/// A pickle that stays in Rust's memory, or a mapped value. The objects loaded from a mapping go on using its memory, so
/// each mapping is loaded only once.
#[pyclass(frozen, module = "billet._native")]
pub struct LargePickle(Data);

impl LargePickle {
    fn bytes(&self) -> &[u8] {
        match &self.0 {
            Data::Inline(bytes) => bytes,
            Data::Mapped(mapping) => mapping.as_ref(),
        }
    }
}

#[pymethods]
impl LargePickle {
    fn __len__(&self) -> usize {
        self.bytes().len()
    }

    fn __bytes__(&self) -> &[u8] {
        self.bytes()
    }
}

impl<'py> IntoPyObject<'py> for Pickle {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        match self.0 {
            Data::Inline(bytes) if bytes.len() < COPIED_BYTES => Ok(PyBytes::new(py, &bytes).into_any()),
            large => LargePickle(large).into_bound_py_any(py),
        }
    }
}

fn pickle_loads(py: Python<'_>) -> PyResult<&Bound<'_, PyAny>> {
    static LOADS: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    LOADS.import(py, "_pickle", "loads")
}

/// Whether a payload comes from Python. No JSON starts like a pickle, a reference or a payload with inputs.
#[pyfunction]
pub fn is_pickle(payload: &Bound<PyAny>) -> PyResult<bool> {
    let bytes = payload.cast::<LargePickle>().map(|large| large.get().bytes()).or_else(|_| payload.extract())?;
    Ok(matches!(bytes.first(), Some(0 | 0x80)))
}

/// Unpickles `bytes` or a `LargePickle`. In a worker, these may also be a reference or a payload with inputs.
#[pyfunction]
pub fn loads<'py>(pickled: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    let py = pickled.py();
    match pickled.cast::<PyBytes>().map(|bytes| bytes.as_bytes()) {
        Ok(bytes @ [0, ..]) => load_bytes(py, Bytes::copy_from_slice(bytes)),
        Ok(_) => pickle_loads(py)?.call1((pickled,)),
        Err(_) => match pickled.cast::<LargePickle>()? {
            large if let Data::Inline(bytes) = &large.get().0 => load_bytes(py, bytes.clone()),
            large => load_mapped(large),
        },
    }
}

/// Unpickles an input of the task whose arguments are being unpickled.
#[pyfunction]
pub fn load_input(py: Python<'_>, position: usize) -> PyResult<Bound<'_, PyAny>> {
    let input = INPUTS.with_borrow(|inputs| inputs.get(position).cloned());
    load_bytes(py, input.ok_or_else(|| PyIndexError::new_err("the task has no such input"))?)
}

fn load_bytes(py: Python<'_>, bytes: Bytes) -> PyResult<Bound<'_, PyAny>> {
    if let Some(value) = ValueRef::decode(&bytes) {
        return load_mapped(&Bound::new(py, LargePickle(Data::Mapped(worker::open(py, &value)?)))?);
    }
    let Some(Arguments { payload, inputs }) = Arguments::decode(&bytes) else {
        return pickle_loads(py)?.call1((borrow(py, &bytes)?,));
    };
    let outer = INPUTS.replace(inputs);
    let loaded = load_bytes(py, payload);
    INPUTS.set(outer);
    loaded
}

fn load_mapped<'py>(large: &Bound<'py, LargePickle>) -> PyResult<Bound<'py, PyAny>> {
    static VIEWS: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let (py, bytes) = (large.py(), large.get().bytes());
    let (Data::Mapped(mapping), Some(parts)) = (&large.get().0, layout::parts_of(bytes)) else {
        // An owner stores a payload with very many inputs as it is.
        return load_bytes(py, Bytes::copy_from_slice(bytes));
    };
    let stream = borrow(py, &bytes[parts[0].clone()])?;
    if parts.len() == 1 {
        return pickle_loads(py)?.call1((stream,));
    }
    let ranges: Vec<_> = parts[1..].iter().map(|part| (part.start, part.end)).collect();
    let buffers = VIEWS.import(py, "billet._code.memory", "views")?.call1((large, mapping.address(), ranges))?;
    pickle_loads(py)?.call((stream,), Some(&[("buffers", buffers)].into_py_dict(py)?))
}

/// The caller must give the view only to the C unpickler, which copies all that it keeps of it.
fn borrow<'py>(py: Python<'py>, data: &[u8]) -> PyResult<Bound<'py, PyAny>> {
    // SAFETY: the view is read-only, and is dropped while the data is still there.
    unsafe {
        let view = ffi::PyMemoryView_FromMemory(data.as_ptr().cast_mut().cast(), data.len() as isize, PYBUF_READ);
        Bound::from_owned_ptr_or_err(py, view)
    }
}

/// Whether the pickle may name `__main__` or `__mp_main__`. Python's `in` is many times slower on a large pickle.
#[pyfunction]
pub fn mentions_main(chunks: Vec<layout::Buffer>) -> bool {
    chunks.iter().any(|chunk| memchr::memmem::find(chunk.as_ref(), b"_main__").is_some())
}
