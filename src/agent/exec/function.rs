//! Runs a Rust function as a task.

use std::panic::{AssertUnwindSafe, catch_unwind};

use bytes::Bytes;

use crate::{
    agent::{
        state::Outcome,
        task::{Call, TaskOutput},
    },
    model::FailureKind,
    values::Values,
};

pub type Function = Box<dyn Fn(&Call) -> Result<Bytes, String> + Send + Sync>;

pub fn run(call: &Call, function: &Function) -> Outcome {
    call.wait_for_gpus();
    let outcome = call.node.values.run(call.payload(), |arguments| {
        let call = &Call { arguments: Some(&arguments), ..*call };
        match catch_unwind(AssertUnwindSafe(|| function(call))) {
            Ok(outcome) => outcome.map_err(|message| FailureKind::Failed.because(message)),
            Err(panic) => {
                let text = panic.downcast_ref::<&str>().copied().or(panic.downcast_ref::<String>().map(String::as_str));
                Err(FailureKind::Crashed.because(format!("the handler panicked: {}", text.unwrap_or("no message"))))
            }
        }
    });
    match outcome {
        Ok(value) => TaskOutput::new(call).finish_with(value, None),
        Err((failure, value)) => TaskOutput::new(call).finish_with(value, Some(failure)),
    }
}
