//! What the agent needs of Linux: to start processes, to end them, and to find out what the machine has.

pub mod child;
pub mod detect;
pub mod guardian;
pub mod port;
pub mod spawn;
pub mod stack;
pub mod tree;
pub mod usage;
