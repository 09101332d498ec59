//! A task's `BILLET_*` variables, as `os.environ` shows them.
//!
//! They change with every task, and `setenv` keeps each value that it is ever given. So they are written only to
//! Python's copy of the environment, and `_environment.py` passes them on to child processes.

use pyo3::{
    prelude::*,
    types::{PyBytes, PyDict},
};

const PREFIX: &str = "BILLET_";

pub struct Variables {
    /// The dictionary behind `os.environ`.
    shown: Py<PyDict>,
    /// Each name with its value, or with `None` if it must be absent.
    wanted: Vec<(Py<PyBytes>, Option<Py<PyBytes>>)>,
}

impl Variables {
    /// Starts from the `BILLET_*` variables that the process was started with.
    pub fn new(py: Python) -> PyResult<Self> {
        let shown: Bound<PyDict> = py.import("os")?.getattr("environ")?.getattr("_data")?.cast_into()?;
        let mut wanted = Vec::new();
        for (name, value) in shown.iter() {
            let name = name.cast_into::<PyBytes>()?;
            let value = value.cast_into::<PyBytes>()?;
            if name.as_bytes().starts_with(PREFIX.as_bytes()) {
                wanted.push((name.unbind(), Some(value.unbind())));
            }
        }
        Ok(Self { shown: shown.unbind(), wanted })
    }

    /// An empty value removes the variable.
    pub fn set(&mut self, py: Python, name: &str, value: &str) {
        let value = (!value.is_empty()).then(|| PyBytes::new(py, value.as_bytes()).unbind());
        match self.wanted.iter_mut().find(|(known, _)| known.as_bytes(py) == name.as_bytes()) {
            Some((_, wanted)) => *wanted = value,
            None => self.wanted.push((PyBytes::new(py, name.as_bytes()).unbind(), value)),
        }
    }

    /// Writes all of the variables to `os.environ`, since the last task may have changed any.
    pub fn apply(&self, py: Python) -> PyResult<()> {
        let shown = self.shown.bind(py);
        for (name, value) in &self.wanted {
            match value {
                Some(value) => shown.set_item(name, value)?,
                None if shown.contains(name)? => shown.del_item(name)?,
                None => {}
            }
        }
        Ok(())
    }
}
