//! The changes that involve more than one table. No function here calls back into one that has called it.
//!
//! | File | What happens there |
//! | --- | --- |
//! | `startup` | The stored records are loaded |
//! | `pass` | Time passes, and what events have marked as due is done |
//! | `peers`, `nodes`, `owners` | Peers connect, send messages and leave |
//! | `groups`, `bundles`, `repairs` | Groups are made and removed, and their bundles are placed |
//! | `actors`, `members`, `calls` | Actors are made and ended, their members are placed, and calls are passed on |
//! | `submit`, `detached`, `dependencies` | Jobs are admitted, and their tasks are queued |
//! | `uploads` | Folders are stored, and kept while they are in use |
//! | `dispatch`, `loans`, `gangs` | Leases are booked, and tasks are sent to nodes |
//! | `reports`, `delivery` | Tasks leave their pipelines, and results go to their owners |
//! | `values` | Value stores find each other, and tasks go to their data |
//! | `avoidance`, `memory` | A job keeps away from nodes that fail its tasks, and books more after it ran out of memory |
//! | `quotas`, `preemption` | Quotas are set, and work is evicted for more urgent work |
//! | `cancel`, `teardown` | Tasks are cancelled, and jobs and owners end |
//! | `recovery`, `restart_pause` | The server finds out what was in flight after a broken stream or a restart |

mod actors;
mod avoidance;
mod bundles;
mod calls;
mod cancel;
mod delivery;
mod dependencies;
mod detached;
mod dispatch;
mod events;
mod gangs;
mod groups;
mod loans;
mod members;
mod memory;
mod nodes;
mod owners;
mod pass;
mod peers;
mod preemption;
mod quotas;
mod recovery;
mod repairs;
mod reports;
mod restart_pause;
mod startup;
mod submit;
mod teardown;
mod uploads;
mod values;

pub use preemption::Evictions;
pub use restart_pause::RestartPause;
pub use teardown::Cleanup;
