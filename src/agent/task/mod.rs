//! One running task, as the code that runs it sees it. That code reaches the node only through [`TaskControl`].

mod call;
mod control;
mod interrupt;
mod output;
mod variables;

pub use call::{Call, NodeSetup};
pub use control::{Pipelined, TaskControl};
pub use interrupt::Interrupt;
pub use output::TaskOutput;
