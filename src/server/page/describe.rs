//! The page's JSON. Its key is shared with people who may only look, so nothing here has a payload, output, a stack or
//! a variable in it.

use itertools::Itertools;
use serde_json::{Value, json};

use crate::{
    model::{
        ActorState, Failure, WaitingReason,
        history::Event,
        overview::{Listing, Overview, Sample},
        views::{ActorView, GroupView, JobView, NodeView, Totals},
    },
    wire::api::{self, running_task::Kind},
};

/// How many runs of equal bundles on one node are shown for a group, and how many members for an actor.
const PLACES_SHOWN: usize = 16;

pub fn all(cluster: Value, overview: Overview, tasks: Option<api::ListTasksResponse>) -> Value {
    let Overview { totals: sums, samples, jobs, actors, groups, nodes, events } = overview;
    let tasks = tasks.map(|api::ListTasksResponse { tasks, total, silent_nodes }| {
        json!({"items": tasks.iter().map(task).collect_vec(), "total": total, "silent": silent_nodes})
    });
    json!({
        "cluster": cluster,
        "totals": totals(&sums),
        "samples": samples.iter().tuple_windows().map(sample).collect_vec(),
        "jobs": listing(jobs, job),
        "actors": listing(actors, actor),
        "groups": listing(groups, group),
        "nodes": listing(nodes, node),
        "events": listing(events, event),
        "tasks": tasks,
    })
}

fn listing<T>(Listing { items, total }: Listing<T>, describe: fn(&T) -> Value) -> Value {
    json!({"items": items.iter().map(describe).collect_vec(), "total": total})
}

/// A variant's name as a word for people, and for the style sheet.
fn word(state: impl std::fmt::Debug) -> String {
    format!("{state:?}").to_lowercase()
}

fn reason(waiting: &Option<WaitingReason>) -> Option<&str> {
    Some(&waiting.as_ref()?.message)
}

fn sample((before, after): (&Sample, &Sample)) -> Value {
    let rate = |count: u64| count as f64 / (after.time - before.time).as_secs_f64();
    let [cpu, gpu, memory] = after.booked;
    json!({
        "time": after.time.as_secs_f64(),
        "succeeded": rate(after.succeeded - before.succeeded),
        "failed": rate(after.failed - before.failed),
        "CPU": cpu,
        "GPU": gpu,
        "memory": memory,
    })
}

fn totals(totals: &Totals) -> Value {
    let resources = totals.total.keys().merge(totals.unmet.keys()).dedup().map(|resource| {
        let [total, free, unmet] =
            [&totals.total, &totals.free, &totals.unmet].map(|sums| sums.get(resource).copied().unwrap_or(0.0));
        json!([resource.to_string(), total - free, total, unmet])
    });
    json!({
        "resources": resources.collect_vec(),
        "nodes": totals.nodes,
        "awayNodes": totals.away_nodes,
        "actors": totals.actors,
        "readyGroups": totals.ready_groups,
        "waitingGroups": totals.pending_groups + totals.repairing_groups,
        "queued": totals.queued_tasks,
        "inFlight": totals.tasks_in_flight,
    })
}

fn job(job: &JobView) -> Value {
    let failures = job.stats.first_failures.iter().map(
        |it| json!({"index": it.index, "node": it.node_name, "attempt": it.attempt, "what": it.failure.headline()}),
    );
    json!({
        "id": job.id.to_string(),
        "name": job.name,
        "program": job.program,
        "namespace": job.namespace,
        "user": job.user,
        "host": job.host,
        "state": word(job.state),
        "reason": reason(&job.waiting),
        "tasks": job.tasks,
        "succeeded": job.ended.succeeded,
        "failed": job.ended.failed,
        "cancelled": job.ended.interrupted,
        "inFlight": job.in_flight,
        "retried": job.stats.retried,
        "peakMemory": job.stats.peak_memory_bytes,
        "submitted": job.submitted.as_secs(),
        "finished": job.finished.map(|time| time.as_secs()),
        "failures": failures.collect_vec(),
    })
}

fn actor(ActorView { record, state, members, waiting }: &ActorView) -> Value {
    let nodes = members.iter().map(|(place, node, _)| (place.node.to_string(), &node.name)).unique();
    let cause = record.cause().filter(|_| *state == ActorState::Ended);
    json!({
        "id": record.id.to_string(),
        "name": record.spec.display_name(),
        "namespace": record.spec.job.namespace,
        "user": record.spec.job.user,
        "state": word(state),
        "reason": cause.map(Failure::headline).or(reason(waiting).map(Into::into)),
        "form": record.spec.form().to_string(),
        "restarts": record.restarts,
        "nodes": nodes.take(PLACES_SHOWN).collect_vec(),
        "nodeCount": members.iter().map(|(place, ..)| place.node).unique().count(),
    })
}

fn group(GroupView { record, state, nodes, waiting }: &GroupView) -> Value {
    let places = nodes
        .iter()
        .enumerate()
        .map(|(index, node)| Some((record.reservation(index)?.node.to_string(), &node.as_ref()?.name)));
    let runs = record.spec.bundles.iter().zip(places).dedup_with_count().take(PLACES_SHOWN);
    json!({
        "id": record.id.to_string(),
        "name": record.spec.name,
        "namespace": record.spec.namespace,
        "state": word(state),
        "reason": reason(waiting),
        "strategy": record.spec.strategy.to_string(),
        "bundles": record.spec.bundles.len(),
        "runs": runs.map(|(count, (bundle, node))| json!([count, bundle.to_string(), node])).collect_vec(),
    })
}

/// Returns the node's id, name, state and number of leases, and its use of each resource. It is an array to keep the
/// JSON small, since there can be ten thousand nodes.
fn node(NodeView { id, spec, free, connected, draining, leases }: &NodeView) -> Value {
    let usage = spec.resources.iter().map(|(resource, total)| {
        json!([resource.to_string(), total.to_f64() - free.get(resource).to_f64(), total.to_f64()])
    });
    let state = if *draining { "draining" } else { ["away", "alive"][usize::from(*connected)] };
    json!([id.to_string(), spec.name, state, leases, usage.collect_vec()])
}

fn event(Event { time, kind, message, node, affected }: &Event) -> Value {
    let node = node.as_ref().map(|(id, name)| (id.to_string(), name));
    json!({"time": time.as_secs(), "kind": kind.describe(), "message": message, "node": node, "affected": affected})
}

fn task(task: &api::RunningTask) -> Value {
    json!({
        "kind": word(task.kind()),
        "id": task.id,
        "name": task.name,
        "index": task.index,
        // A task's item is its payload.
        "method": (task.kind() == Kind::Call).then_some(&task.item),
        "node": [&task.node_id, &task.node_name],
        "pid": task.pid,
        "age": task.age.map_or(0, |age| age.seconds),
        "attempt": task.attempt,
        "memory": task.memory_bytes,
    })
}
