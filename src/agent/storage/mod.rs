//! The agent's data directory, and the output of detached tasks that it keeps there.

pub mod directory;
mod kept_output;
mod logs;

pub use directory::Directory;
pub use kept_output::{KeptOutput, RunFiles};
pub use logs::{LogWriter, Logs};
