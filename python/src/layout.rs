//! A Python object as a value: the lengths of its parts, its pickle, and then the pickle's out-of-band buffers.

use std::{
    ffi::{c_int, c_void},
    ops::Range,
};

use bytes::Buf;
use pyo3::{ffi::PyObject, prelude::*};

const MARK: &[u8; 8] = b"\0pickle5";
/// Arrow asks for this alignment, and it suits every vector instruction.
const ALIGNMENT: usize = 64;

/// `Py_buffer`. It is the same in every version of Python, but is part of the stable ABI only from 3.11 on.
#[repr(C)]
struct View {
    start: *const u8,
    object: *mut PyObject,
    length: isize,
    item_size: isize,
    is_read_only: c_int,
    dimensions: c_int,
    rest: [*mut c_void; 5],
}

unsafe extern "C" {
    fn PyObject_GetBuffer(object: *mut PyObject, view: *mut View, flags: c_int) -> c_int;
    fn PyBuffer_Release(view: *mut View);
}

/// The bytes of any Python object that has them in one piece. It cannot leave its thread, which holds the GIL.
pub struct Buffer(Box<View>);

impl FromPyObject<'_, '_> for Buffer {
    type Error = PyErr;

    fn extract(object: Borrowed<PyAny>) -> PyResult<Self> {
        // SAFETY: all zeros is a valid `View`, and Python fills it in for the simple request 0.
        unsafe {
            let mut view = Box::<View>::new_zeroed().assume_init();
            match PyObject_GetBuffer(object.as_ptr(), &mut *view, 0) {
                0 => Ok(Self(view)),
                _ => Err(PyErr::fetch(object.py())),
            }
        }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the object keeps this memory until the view is released.
        if self.0.length == 0 {
            &[]
        } else {
            unsafe { std::slice::from_raw_parts(self.0.start, self.0.length as usize) }
        }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: the view was filled in, and this thread holds the GIL.
        unsafe { PyBuffer_Release(&mut *self.0) }
    }
}

/// A pickle in the pieces in which it was written, and its out-of-band buffers.
#[derive(FromPyObject)]
pub struct Parts {
    chunks: Vec<Buffer>,
    buffers: Vec<Buffer>,
}

impl Parts {
    /// Calls `store` with the pieces of the value, and lets other Python threads run meanwhile.
    pub fn store<T: Send>(&self, py: Python, store: impl FnOnce(&[&[u8]]) -> T + Send) -> T {
        let parts: Vec<Vec<&[u8]>> = std::iter::once(self.chunks.iter().map(AsRef::as_ref).collect())
            .chain(self.buffers.iter().map(|buffer| vec![buffer.as_ref()]))
            .collect();
        let lengths = parts.iter().map(|pieces| pieces.iter().map(|piece| piece.len()).sum());
        let numbers = std::iter::once(parts.len()).chain(lengths).flat_map(|number| (number as u64).to_be_bytes());
        let header: Vec<u8> = MARK.iter().copied().chain(numbers).collect();
        let mut size = header.len();
        let mut all = vec![&header[..]];
        for pieces in parts {
            let padding = &[0; ALIGNMENT][..size.next_multiple_of(ALIGNMENT) - size];
            for piece in std::iter::once(padding).chain(pieces) {
                size += piece.len();
                all.push(piece);
            }
        }
        py.detach(|| store(&all))
    }
}

/// Where the pickle and each buffer lie. Returns `None` for bytes that have another layout.
pub fn parts_of(value: &[u8]) -> Option<Vec<Range<usize>>> {
    let mut header = value.strip_prefix(MARK)?;
    let count = header.try_get_u64().ok().filter(|count| (1..value.len() as u64).contains(count))? as usize;
    let mut end = MARK.len() + 8 * (1 + count);
    let next_part = |_| {
        let start = end.next_multiple_of(ALIGNMENT);
        end = start.checked_add(header.try_get_u64().ok()? as usize).filter(|end| *end <= value.len())?;
        Some(start..end)
    };
    (0..count).map(next_part).collect()
}
