//! Runs a Rust function as a task.

use std::panic::{AssertUnwindSafe, catch_unwind};

use bytes::Bytes;

use crate::{
    agent::{
        state::Outcome,
        task::{Call, TaskOutput},
    },
    model::FailureKind,
};

pub type Function = Box<dyn Fn(&Call) -> Result<Bytes, String> + Send + Sync>;

pub fn run(call: &Call, function: &Function) -> Outcome {
    call.wait_for_gpus();
    let (value, failure) = match catch_unwind(AssertUnwindSafe(|| function(call))) {
        Ok(Ok(value)) => (value, None),
        Ok(Err(message)) => (Bytes::new(), Some(FailureKind::Failed.because(message))),
        Err(panic) => {
            let text = panic.downcast_ref::<&str>().copied().or(panic.downcast_ref::<String>().map(String::as_str));
            let message = format!("the handler panicked: {}", text.unwrap_or("no message"));
            (Bytes::new(), Some(FailureKind::Crashed.because(message)))
        }
    };
    TaskOutput::new(call).finish_with(value, failure)
}
