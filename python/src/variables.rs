//! Environment variables that change with every task.
//!
//! `setenv` keeps each value that it is ever given, so a worker would grow without end. `putenv` takes a buffer instead,
//! which is then written over.

use std::{collections::HashMap, ffi::CString, io::Write};

use pyo3::{
    prelude::*,
    types::{PyBytes, PyDict},
};

/// Room for a name and the longest value, which is that of `BILLET_PARENT`.
const BUFFER_BYTES: usize = 256;

struct Variable {
    name: CString,
    key: Py<PyBytes>,
    /// Never freed, since the environment points to it.
    buffer: &'static mut [u8; BUFFER_BYTES],
}

pub struct Variables {
    /// The dictionary behind `os.environ`, which is a copy that Python made when it started.
    copy: Py<PyDict>,
    all: HashMap<String, Variable>,
}

impl Variables {
    pub fn new(py: Python) -> PyResult<Self> {
        Ok(Self { copy: py.import("os")?.getattr("environ")?.getattr("_data")?.extract()?, all: HashMap::new() })
    }

    /// Adds the variable to the environment, or removes it if the value is empty.
    pub fn define(&mut self, py: Python, name: &str, value: &str) -> PyResult<()> {
        if !self.all.contains_key(name) {
            let (key, buffer) = (PyBytes::new(py, name.as_bytes()).unbind(), Box::leak(Box::new([0; BUFFER_BYTES])));
            self.all.insert(name.into(), Variable { name: CString::new(name)?, key, buffer });
        }
        self.change(py, name, value)?;
        let variable = self.all.get_mut(name).expect("it has just been added");
        if value.is_empty() {
            // SAFETY: the name is a C string, and Python changes the environment only under the GIL, which is held.
            unsafe { libc::unsetenv(variable.name.as_ptr()) };
            return self.copy.bind(py).del_item(&variable.key);
        }
        // SAFETY: as above. The buffer is never freed, and its last byte is always NUL.
        unsafe { libc::putenv(variable.buffer.as_mut_ptr().cast()) };
        Ok(())
    }

    /// Gives a variable that has been defined another value.
    pub fn change(&mut self, py: Python, name: &str, value: &str) -> PyResult<()> {
        let Some(variable) = self.all.get_mut(name) else { return Ok(()) };
        write!(&mut variable.buffer[..BUFFER_BYTES - 1], "{name}={value}\0")?;
        self.copy.bind(py).set_item(&variable.key, PyBytes::new(py, value.as_bytes()))
    }
}
