//! The status page: one document with everything in it, and the JSON that it asks for every second.

use std::{collections::HashMap, sync::LazyLock};

use axum::response::{IntoResponse, Response};
use http::{
    StatusCode, Uri,
    header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE},
};
use itertools::Itertools;
use serde_json::{Value, json};

use super::context::Shared;
use crate::{
    model::{
        Resource, VERSION,
        views::{GroupView, KeyView, NodeView, Overview, Totals},
    },
    wire::values::random_id,
};

/// How many runs of equal bundles on one node are shown for a group.
const RUNS_SHOWN: usize = 16;

static DOCUMENT: LazyLock<String> = LazyLock::new(|| {
    include_str!("page.html").replace("{style}", include_str!("page.css")).replace("{script}", include_str!("page.js"))
});

/// Returns the page, which contains no cluster data. Without a valid key it is sent with status 401, and asks for one.
pub fn document(status: StatusCode) -> Response {
    let nonce = format!("{:016x}", random_id());
    let policy = format!(
        "default-src 'none'; script-src 'nonce-{nonce}'; style-src 'nonce-{nonce}'; connect-src 'self'; img-src data:; \
         form-action 'none'; base-uri 'none'; frame-ancestors 'none'"
    );
    let headers = [(CONTENT_TYPE, "text/html; charset=utf-8"), (CONTENT_SECURITY_POLICY, &policy)];
    (status, headers, DOCUMENT.replace("{nonce}", &nonce)).into_response()
}

pub async fn data(shared: &Shared, uri: &Uri) -> Response {
    let mut query: HashMap<_, _> = form_urlencoded::parse(uri.query().unwrap_or("").as_bytes()).into_owned().collect();
    let filter = query.remove("filter").unwrap_or_default();
    let read = shared.call(move |driver| Ok((driver.scheduler.epoch().cluster, driver.scheduler.overview(&filter))));
    let (cluster, overview) = match read.await {
        Ok(read) => read,
        Err(error) => return (StatusCode::SERVICE_UNAVAILABLE, error.message).into_response(),
    };
    let identity = json!({"id": cluster.to_string(), "version": VERSION, "leader": shared.advertise.to_string()});
    // The JSON is built on another thread, since with thousands of nodes it takes long enough to delay a probe.
    match tokio::task::spawn_blocking(move || describe(identity, overview).to_string()).await {
        Ok(text) => ([(CONTENT_TYPE, "application/json"), (CACHE_CONTROL, "no-store")], text).into_response(),
        Err(error) => (StatusCode::SERVICE_UNAVAILABLE, error.to_string()).into_response(),
    }
}

fn describe(cluster: Value, Overview { status, history, nodes, groups, keys }: Overview) -> Value {
    let rates = history.iter().tuple_windows().map(|(before, after)| {
        let seconds = (after.0 - before.0).as_secs_f64();
        json!([after.0.as_secs_f64(), (after.1 - before.1) as f64 / seconds, (after.2 - before.2) as f64 / seconds])
    });
    let waiting = status.waiting.iter().map(|waiting| {
        let kind = format!("{:?}", waiting.reason.kind);
        json!({"id": waiting.id, "name": waiting.name, "kind": kind, "reason": waiting.reason.message})
    });
    json!({
        "cluster": cluster,
        "totals": describe_totals(&status.totals),
        "rates": rates.collect_vec(),
        "losses": status.losses.iter().map(|loss| json!([loss.name, loss.reason, loss.time.as_secs()])).collect_vec(),
        "waiting": waiting.collect_vec(),
        "nodes": nodes.iter().map(describe_node).collect_vec(),
        "groups": groups.iter().map(describe_group).collect_vec(),
        "keys": keys.iter().map(describe_key).collect_vec(),
    })
}

fn describe_totals(totals: &Totals) -> Value {
    let resources = totals.total.keys().merge(totals.unmet.keys()).dedup().take(8).map(|resource| {
        let [total, free, unmet] =
            [&totals.total, &totals.free, &totals.unmet].map(|sums| sums.get(resource).copied().unwrap_or(0.0));
        json!({"name": resource.to_string(), "used": total - free, "total": total, "unmet": unmet})
    });
    json!({
        "resources": resources.collect_vec(),
        "readyGroups": totals.ready_groups,
        "waitingGroups": totals.pending_groups + totals.repairing_groups,
        "keys": totals.scheduling_keys,
        "leases": totals.leases,
        "queued": totals.queued_tasks,
        "inFlight": totals.tasks_in_flight,
    })
}

/// Returns the node's name, state, number of leases and use of each resource. It is an array to keep the JSON small,
/// since there can be ten thousand nodes.
fn describe_node(NodeView { spec, free, connected, draining, leases, .. }: &NodeView) -> Value {
    let usage = spec.resources.iter().take(4).map(|(resource, total): (&Resource, _)| {
        json!([resource.to_string(), total.to_f64() - free.get(resource).to_f64(), total.to_f64()])
    });
    let state = if *draining { "draining" } else { ["away", "alive"][usize::from(*connected)] };
    json!([spec.name, state, leases, usage.collect_vec()])
}

fn describe_group(GroupView { record, state, nodes, .. }: &GroupView) -> Value {
    let placed = record.spec.bundles.iter().zip(nodes.iter().map(|node| node.as_ref().map(|node| &node.name)));
    let runs = placed.dedup_with_count().take(RUNS_SHOWN);
    json!({
        "id": record.id.to_string(),
        "name": record.spec.name,
        "namespace": record.spec.namespace,
        "state": format!("{state:?}").to_lowercase(),
        "strategy": record.spec.strategy.to_string(),
        "bundles": record.spec.bundles.len(),
        "runs": runs.map(|(count, (bundle, node))| json!([count, bundle.to_string(), node])).collect_vec(),
    })
}

fn describe_key(key: &KeyView) -> Value {
    let group = key.group.as_ref().map(|group| match group.spec.name.as_str() {
        "" => group.id.to_string(),
        name => name.into(),
    });
    json!({
        "program": key.program,
        "need": key.need.to_string(),
        "group": group,
        "queued": key.queued,
        "inFlight": key.in_flight,
        "leases": key.leases,
        "seconds": key.task_length.map(|length| length.as_secs_f64()),
        "pipelines": key.pipelines.iter().map(|each| json!([each.node_name, each.tasks, each.window])).collect_vec(),
    })
}
