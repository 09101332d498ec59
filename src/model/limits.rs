//! The limits on what users send and keep, each with its reason.

use std::time::Duration;

use super::{Error, Result};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// This is for names, namespaces, request ids and resource names. Any DNS name fits.
pub const NAME_BYTES: usize = 253;
/// A selector must be short, since it is matched against many nodes.
pub const SELECTOR_BYTES: usize = 4 * KIB;
/// Kinds of resource in one bundle, job or node, and labels or handlers on one node.
pub const MAP_ENTRIES: usize = 128;
pub const GPUS_PER_NODE: usize = 1024;
pub const BUNDLES_PER_GROUP: usize = 10_000;
/// Kinds of resource in one group. Placement costs memory in proportion.
pub const RESOURCES_PER_GROUP: usize = 128;
/// A group's bundles or a detached job's spec, encoded. Each is one record, and etcd takes 1.5 MiB at once.
pub const STORED_SPEC_BYTES: usize = MIB;
/// An upload or an actor's context is stored in pieces of this size, for the same reason.
pub const STORED_PIECE_BYTES: usize = 512 * KIB;
/// A command's arguments and environment together. Linux refuses to start a process with much more.
pub const COMMAND_BYTES: usize = MIB;
/// Live groups, all of which stay in memory.
pub const GROUPS: usize = 1_000_000;
/// Removed groups that can still be looked up, and replayed requests. The same limits apply separately to actors.
pub const REMOVED_GROUPS: usize = 10_000;
/// Live actors, all of which stay in memory.
pub const ACTORS: usize = 1_000_000;
/// These two keep the list of all quotas small enough for one reply.
pub const QUOTAS: usize = 4096;
pub const RESOURCES_PER_QUOTA: usize = 16;
/// An actor's members are in its one record.
pub const MEMBERS_PER_ACTOR: usize = 10_000;
/// An actor's spec without its context, and what a failed constructor gives. Both are in that record too.
pub const ACTOR_FIELD_BYTES: usize = 256 * KIB;
/// The context of one actor and of all of them. Contexts are stored, since a restart needs them.
pub const ACTOR_CONTEXT_BYTES: usize = 64 * MIB;
pub const ALL_ACTOR_CONTEXTS_BYTES: usize = 512 * MIB;
/// The unfinished calls that one handle may have sent. Later ones wait in the client.
pub const HANDLE_CREDIT_BYTES: usize = 256 * MIB;
/// A call or a result up to this size may skip the server. It fits any socket's buffer, so sending it never waits.
pub const DIRECT_BYTES: usize = 8 * KIB;
/// A stream stays this far ahead of its reader. With the overhead, that is at most 1,024 items.
pub const STREAM_WINDOW_BYTES: u64 = MIB as u64;
pub const ITEM_OVERHEAD_BYTES: u64 = KIB as u64;
/// An owned task's payload or value, or an owned job's context.
pub const PAYLOAD_BYTES: usize = 256 * MIB;
/// From this size on, an argument or a result is a value, and does not pass through the server.
pub const VALUE_BYTES: usize = 128 * KIB;
/// What an owner remembers in order to make lost values again: the payloads and inputs of finished tasks.
pub const LINEAGE_BYTES: usize = 256 * MIB;
/// A detached task's payload, which must fit one record.
pub const DETACHED_PAYLOAD_BYTES: usize = 512 * KIB;
/// Tasks in one detached job, which with their results must fit the store's budget.
pub const DETACHED_TASKS: usize = 5_000_000;
/// One `Submit` call.
pub const SUBMISSION_BYTES: usize = 256 * MIB;
/// What detached jobs may store together: well below etcd's quota of 2 GiB, and all of it is also in memory.
pub const STORED_BYTES: usize = 1024 * MIB;
/// One upload, as its files and as its archive, and all stored archives together. The server keeps those in memory too.
pub const UPLOAD_BYTES: usize = 128 * MIB;
pub const ALL_UPLOADS_BYTES: usize = 384 * MIB;
pub const UPLOAD_FILES: usize = 100_000;
/// An upload that nothing uses is kept for at least the first, so that its job can follow, and at most the second.
pub const UPLOAD_GRACE: Duration = Duration::from_secs(60);
pub const UPLOAD_RETENTION: Duration = Duration::from_hours(24);
/// A job's requirements together. Its tasks get them in one variable.
pub const REQUIREMENTS_BYTES: usize = 64 * KIB;
/// An install may take this long, which is enough for PyTorch with CUDA on a slow link.
pub const LONGEST_INSTALL: Duration = Duration::from_mins(20);
/// What a node keeps of uploads and packages by default.
pub const ENVIRONMENT_DISK_BYTES: u64 = 20 << 30;
/// The jobs that one job waits for.
pub const DEPENDENCIES: usize = 1024;
/// A detached task's value and output go to the store up to this size, and otherwise stay on the node.
pub const STORED_OUTPUT_BYTES: usize = 4 * KIB;
/// What a node keeps of longer output by default: for one task, and in all.
pub const TASK_OUTPUT_BYTES: u64 = 4 << 30;
pub const KEPT_OUTPUT_BYTES: u64 = 64 << 30;
/// How long a finished detached job is kept if its results were never read to the end.
pub const UNREAD_JOB_RETENTION: Duration = Duration::from_secs(30 * 24 * 3600);
/// How long a finished detached job is kept after its results were read, unless the store needs the room.
pub const READ_JOB_RETENTION: Duration = Duration::from_secs(7 * 24 * 3600);
/// The history has this many chunks of finished jobs and as many of events, which makes 1,000 of each.
pub const HISTORY_CHUNKS: usize = 40;
pub const HISTORY_CHUNK_ENTRIES: usize = 25;
/// A node keeps this much of the latest output of each task and member, and this much of all that have ended.
pub const LOG_BYTES: usize = 128 * KIB;
pub const ENDED_LOGS_BYTES: usize = 8 * MIB;
/// The running tasks in one reply, without and with their stacks.
pub const LISTED_TASKS: usize = 10_000;
pub const LISTED_STACKS: usize = 100;
pub const JOBS_PER_OWNER: usize = 1_000_000;
/// Calls that may wait for the loop or for a commit. More are refused.
pub const CALLS: usize = 65_536;
/// A client queues any calls beyond this. It is high because a standby forwards all of its calls on one connection.
pub const CALLS_PER_CONNECTION: u32 = 65_536;
/// The size of a call that needs no token. It has room for the ids of 40,000 nodes.
pub const TOKENLESS_CALL_BYTES: usize = MIB;

/// A frame on a stream. Anything larger is cut up, so that it delays no cancel or heartbeat.
pub const FRAME_BYTES: usize = MIB;
/// Batches, pages and pieces of output are closed at this size, well within a frame.
pub const BATCH_BYTES: usize = 256 * KIB;
/// What a task weighs beside its payload, for credit.
pub const TASK_OVERHEAD_BYTES: usize = 64;
/// The unfinished tasks that the server holds for one owner, and for all of them.
pub const OWNER_CREDIT_BYTES: usize = 256 * MIB;
pub const ALL_OWNERS_CREDIT_BYTES: usize = 2048 * MIB;
/// The contexts of one owner's open jobs. They need a limit of their own, since the credit counts only jobs with
/// unfinished tasks.
pub const OWNER_CONTEXT_BYTES: usize = 2048 * MIB;
/// The most that an owner holds of unread events. The same limit applies separately to large values still arriving.
pub const UNREAD_BYTES: usize = 32 * MIB;
/// The unacknowledged reports that one node may have for one owner. The three are the least, the most, and the total
/// for all nodes.
pub const LEAST_REPORT_CREDIT_BYTES: usize = 64 * KIB;
pub const MOST_REPORT_CREDIT_BYTES: usize = 4 * MIB;
pub const ALL_NODES_REPORT_CREDIT_BYTES: usize = 32 * MIB;
/// A pipeline takes no further task once its payloads are this large.
pub const PIPELINE_BYTES: usize = 4 * MIB;
/// Limits a key's leases if its tasks take no CPU, since those tasks would otherwise all start at once.
pub const LEASES_WITHOUT_CPU_PER_NODE: usize = 256;
/// A worker that waits for its owner lends its CPU, and the borrower may lend it on. This limits the processes on one
/// CPU.
pub const LOANS_IN_A_ROW: usize = 4;
/// Both ends of a stream send a frame at least this often.
pub const LONGEST_HEARTBEAT: Duration = Duration::from_secs(2);
/// A worker process may take this long to start. Preparing for a job pauses a task's time-out for at most this long too.
pub const LONGEST_SET_UP: Duration = Duration::from_secs(120);
/// A handler's failure message is cut to this length, since it goes into every report and record of the task.
pub const MESSAGE_BYTES: usize = 16 * KIB;
/// The time between TERM and KILL.
pub const STOP_GRACE: Duration = Duration::from_secs(2);
/// How long a Python worker gets to run `atexit` and flush its files, before TERM.
pub const EXIT_GRACE: Duration = Duration::from_secs(5);
/// The longest time-out or wait. It keeps sums of times far from overflowing.
pub const LONGEST_DURATION: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

/// The limits that `GetClusterMetadata` reports.
pub const PUBLISHED: [(&str, usize); 14] = [
    ("name_bytes", NAME_BYTES),
    ("bundles_per_group", BUNDLES_PER_GROUP),
    ("groups", GROUPS),
    ("stored_spec_bytes", STORED_SPEC_BYTES),
    ("command_bytes", COMMAND_BYTES),
    ("payload_bytes", PAYLOAD_BYTES),
    ("detached_payload_bytes", DETACHED_PAYLOAD_BYTES),
    ("submission_bytes", SUBMISSION_BYTES),
    ("stored_bytes", STORED_BYTES),
    ("actors", ACTORS),
    ("members_per_actor", MEMBERS_PER_ACTOR),
    ("actor_context_bytes", ACTOR_CONTEXT_BYTES),
    ("upload_bytes", UPLOAD_BYTES),
    ("frame_bytes", FRAME_BYTES),
];

/// Refuses `count` of `what` if that is past `limit`.
pub fn check(what: &str, count: usize, limit: usize) -> Result<()> {
    if count > limit {
        return Err(Error::invalid(format!("too many {what}: {count}, and the limit is {limit}")));
    }
    Ok(())
}

/// Refuses a name that is too long, or that would garble a log or a table.
pub fn check_name(what: &str, name: &str) -> Result<()> {
    check(&format!("bytes in the {what}"), name.len(), NAME_BYTES)?;
    if name.contains(char::is_control) {
        return Err(Error::invalid(format!("the {what} {name:?} has a control character")));
    }
    Ok(())
}
