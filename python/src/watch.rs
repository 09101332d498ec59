//! Tells whether Python objects have changed, for far less than pickling them again would cost.
//!
//! A watch keeps a shallow copy of each container that it has been given, and compares by identity.

use pyo3::{
    prelude::*,
    types::{PyBool, PyBytes, PyComplex, PyDict, PyFloat, PyFrozenSet, PyInt, PyList, PySet, PyString, PyTuple},
};
use rustc_hash::FxHashSet;

type Object = Py<PyAny>;

enum Check {
    Dict(Py<PyDict>, Vec<(Object, Object)>),
    List(Py<PyList>, Vec<Object>),
    Length(Py<PyDict>, usize),
    Iterable(Object, Vec<Object>),
    /// What a key or an attribute gave, if it was there.
    Key(Py<PyDict>, Object, Option<Object>),
    Attribute(Object, Py<PyString>, Option<Object>),
    Other(Py<Watch>),
}

fn is_same(now: Option<Bound<PyAny>>, before: &Option<Object>) -> bool {
    now.as_ref().map(Bound::as_ptr) == before.as_ref().map(Py::as_ptr)
}

impl Check {
    fn holds(&self, py: Python) -> bool {
        match self {
            Self::Dict(dict, before) => {
                let dict = dict.bind(py);
                dict.len() == before.len()
                    && dict.iter().zip(before).all(|(now, before)| now.0.is(&before.0) && now.1.is(&before.1))
            }
            Self::List(list, before) => {
                let list = list.bind(py);
                list.len() == before.len() && list.iter().zip(before).all(|(now, before)| now.is(before))
            }
            Self::Length(dict, before) => dict.bind(py).len() == *before,
            Self::Iterable(iterable, before) => items_of(iterable.bind(py)).is_ok_and(|now| {
                now.len() == before.len() && now.iter().zip(before).all(|(now, before)| now.is(before))
            }),
            Self::Key(dict, key, before) => dict.bind(py).get_item(key).is_ok_and(|now| is_same(now, before)),
            Self::Attribute(object, name, before) => is_same(object.bind(py).getattr(name).ok(), before),
            Self::Other(watch) => watch.borrow(py).is_current(py),
        }
    }
}

fn items_of<'py>(iterable: &Bound<'py, PyAny>) -> PyResult<Vec<Bound<'py, PyAny>>> {
    iterable.try_iter()?.collect()
}

fn unbound(items: &[Bound<PyAny>]) -> Vec<Object> {
    items.iter().map(|item| item.clone().unbind()).collect()
}

fn is_scalar(value: &Bound<PyAny>) -> bool {
    value.is_exact_instance_of::<PyString>()
        || value.is_exact_instance_of::<PyInt>()
        || value.is_exact_instance_of::<PyFloat>()
        || value.is_exact_instance_of::<PyBytes>()
        || value.is_exact_instance_of::<PyBool>()
        || value.is_exact_instance_of::<PyComplex>()
        || value.is_none()
}

#[pyclass(module = "billet._native")]
pub struct Watch {
    checks: Vec<Check>,
    /// The addresses of the objects that have been looked into, and those objects, so that no address is used again.
    seen: FxHashSet<usize>,
    kept: Vec<Object>,
    /// This is cleared when an object is found whose changes a watch cannot see.
    #[pyo3(get, set)]
    is_complete: bool,
}

impl Watch {
    /// Watches a container's own items, and returns them.
    fn add_container<'py>(&mut self, container: &Bound<'py, PyAny>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        if let Ok(dict) = container.cast::<PyDict>() {
            self.add_dict(dict);
            return Ok(dict.iter().flat_map(|(key, value)| [key, value]).collect());
        }
        let items = items_of(container)?;
        if let Ok(list) = container.cast_exact::<PyList>() {
            self.checks.push(Check::List(list.clone().unbind(), unbound(&items)));
        } else if !container.is_instance_of::<PyTuple>() && !container.is_instance_of::<PyFrozenSet>() {
            self.checks.push(Check::Iterable(container.clone().unbind(), unbound(&items)));
        }
        Ok(items)
    }
}

#[pymethods]
impl Watch {
    #[new]
    fn new() -> Self {
        Self { checks: Vec::new(), seen: FxHashSet::default(), kept: Vec::new(), is_complete: true }
    }

    /// Watches the values and all built-in containers in them. Returns the other objects in them, each only once.
    fn add<'py>(&mut self, mut values: Vec<Bound<'py, PyAny>>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let mut others = Vec::new();
        while let Some(value) = values.pop() {
            if is_scalar(&value) || !self.seen.insert(value.as_ptr() as usize) {
                continue;
            }
            self.kept.push(value.clone().unbind());
            let is_container = value.is_exact_instance_of::<PyDict>()
                || value.is_exact_instance_of::<PyList>()
                || value.is_exact_instance_of::<PyTuple>()
                || value.is_exact_instance_of::<PySet>()
                || value.is_exact_instance_of::<PyFrozenSet>();
            if is_container {
                values.extend(self.add_container(&value)?);
            } else {
                others.push(value);
            }
        }
        Ok(others)
    }

    /// Watches the items of a container of any class, and returns them.
    fn add_items<'py>(&mut self, container: &Bound<'py, PyAny>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        self.add_container(container)
    }

    /// Watches which objects a dictionary holds, and does not look into them.
    fn add_dict(&mut self, dict: &Bound<PyDict>) {
        let items = dict.iter().map(|(key, value)| (key.unbind(), value.unbind())).collect();
        self.checks.push(Check::Dict(dict.clone().unbind(), items));
    }

    fn add_length(&mut self, dict: Bound<PyDict>) {
        self.checks.push(Check::Length(dict.clone().unbind(), dict.len()));
    }

    fn add_key(&mut self, dict: Bound<PyDict>, key: Object) -> PyResult<()> {
        let value = dict.get_item(&key)?.map(Bound::unbind);
        self.checks.push(Check::Key(dict.unbind(), key, value));
        Ok(())
    }

    /// Returns the attribute's value, or `None` if there is none.
    fn add_attribute<'py>(&mut self, object: Bound<'py, PyAny>, name: Py<PyString>) -> Option<Bound<'py, PyAny>> {
        let value = object.getattr(&name).ok();
        self.checks.push(Check::Attribute(object.unbind(), name, value.clone().map(Bound::unbind)));
        value
    }

    /// Also watches everything that `other` watches.
    fn include(&mut self, other: Bound<Self>) {
        self.is_complete &= other.borrow().is_complete;
        self.checks.push(Check::Other(other.unbind()));
    }

    /// Whether the watch has found nothing that could change.
    fn is_empty(&self) -> bool {
        self.checks.is_empty()
    }

    fn is_current(&self, py: Python) -> bool {
        self.checks.iter().all(|check| check.holds(py))
    }
}
