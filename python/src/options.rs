//! The options of an executor's tasks. Those that are not given keep the defaults of the Rust client.

use std::collections::BTreeMap;

use billet::{JobSpec, api, model::Hint};
use pyo3::{
    exceptions::{PyOverflowError, PyTypeError, PyValueError},
    prelude::*,
};

use crate::conversions::{amounts, exception, grace, parse, seconds};

/// A job's spec, without its function.
#[pyclass(frozen, module = "billet._native")]
pub struct Options(pub JobSpec);

#[pymethods]
impl Options {
    #[new]
    fn new(py: Python, handler: String, given: BTreeMap<String, Bound<PyAny>>) -> PyResult<Self> {
        let mut spec = JobSpec { live_output: true, ..JobSpec::handler(handler) };
        for (name, value) in given {
            match set(&mut spec, &name, &value) {
                Err(error)
                    if error.is_instance_of::<PyTypeError>(py) || error.is_instance_of::<PyOverflowError>(py) =>
                {
                    return Err(PyTypeError::new_err(format!(
                        "the option {name} cannot be {value:?}: {}",
                        error.value(py)
                    )));
                }
                outcome => outcome?,
            }
        }
        // The server's own checks run here too, so that a mistake is raised where it is made.
        api::JobSpec::from(&spec).try_into().map(Self).map_err(exception)
    }
}

fn set(spec: &mut JobSpec, name: &str, value: &Bound<PyAny>) -> PyResult<()> {
    match name {
        "resources" => spec.resources = amounts(value.extract()?)?,
        "group" => spec.group = Some(parse(&value.extract::<String>()?)?),
        "bundle_index" => spec.bundle_index = value.extract()?,
        "inherit_placement_group" => spec.inherit_placement_group = value.extract()?,
        "selector" => spec.selector = parse(&value.extract::<String>()?)?,
        "hint" => spec.hint = Some(hint(&value.extract::<String>()?)?),
        "priority" => spec.priority = value.extract()?,
        "retries" => spec.retries = value.extract()?,
        "retry_failed" => spec.retry_failed = value.extract()?,
        "timeout" => spec.timeout = Some(seconds(value.extract()?)?),
        "env" => spec.env = value.extract()?,
        "fail_if_infeasible" => spec.fail_if_infeasible = value.extract()?,
        "upload" => spec.environment.upload = Some(parse(&value.extract::<String>()?)?),
        "packages" => spec.environment.packages = value.extract()?,
        "name" => spec.name = value.extract()?,
        "namespace" => spec.namespace = value.extract()?,
        "max_running" => spec.max_running = value.extract()?,
        // The options are set in the order of their names, so this one comes before "preemptible".
        "grace" => spec.preemptible = grace(true, value.extract()?)?,
        "preemptible" => spec.preemptible = value.extract::<bool>()?.then(|| spec.preemptible.unwrap_or_default()),
        _ => return Err(PyValueError::new_err(format!("there is no option {name}"))),
    }
    Ok(())
}

fn hint(name: &str) -> PyResult<Hint> {
    match name.to_lowercase().replace('-', "_").as_str() {
        "spread" => Ok(Hint::Spread),
        "stay_with_caller" => Ok(Hint::StayWithCaller),
        _ => Err(PyValueError::new_err("the hints are spread and stay_with_caller")),
    }
}
