//! Prometheus metrics. No label takes a name that users choose, but for a bounded number of resources.

use std::{
    collections::BTreeMap,
    sync::atomic::AtomicU64,
    time::{Duration, Instant},
};

use axum::response::{IntoResponse, Response};
use http::header::CONTENT_TYPE;
use itertools::Itertools;
use prometheus_client::{
    encoding::text::encode,
    metrics::{
        counter::{ConstCounter, Counter},
        family::Family,
        gauge::{ConstGauge, Gauge},
        info::Info,
    },
    registry::Registry,
};

use super::{context::Shared, role::Role};
use crate::model::{Resource, VERSION, views::Totals};

/// At most this many resources get metrics: `CPU`, `GPU`, `memory`, and then others in the order of their names.
const RESOURCES_SHOWN: usize = 32;
/// Scrapes reuse the totals for this long, since the probe port needs no token and each read costs the loop time.
const FRESH_FOR: Duration = Duration::from_millis(500);
/// A scrape waits this long for the totals, so that the other metrics are still served when the loop is stuck.
const TOTALS_TIMEOUT: Duration = Duration::from_secs(2);

type Labelled<M> = Family<[(&'static str, String); 1], M>;

/// This server's own metrics, and if it leads those of the cluster.
pub async fn scrape(shared: &Shared) -> Response {
    let mut registry = Registry::with_prefix("billet");
    let role = shared.role.borrow().clone();
    let metrics = &shared.monitor;
    let flag = |is_so: bool| ConstGauge::new(i64::from(is_so));
    registry.register("build", "The server's release", Info::new([("version", VERSION)]));
    registry.register("ready", "Whether this server takes calls", flag(shared.is_ready(&role)));
    registry.register("leader", "Whether this server makes the decisions", flag(matches!(role, Role::Leader(_))));
    registry.register("commit_seconds", "How long the store's commits take", metrics.commit_seconds.clone());
    registry.register("loop_turn_seconds", "How long the turns of the loop take", metrics.turn_seconds.clone());
    if let Some(totals) = totals(shared).await {
        register_state(&mut registry, &totals);
        register_counts(&mut registry, &totals);
        register_resources(&mut registry, &totals);
    }
    let mut text = String::new();
    encode(&mut text, &registry).expect("a string takes anything");
    ([(CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text).into_response()
}

async fn totals(shared: &Shared) -> Option<Totals> {
    let mut latest = shared.latest_totals.lock().await;
    if latest.as_ref().is_none_or(|(read, _)| read.elapsed() > FRESH_FOR) {
        let totals = tokio::time::timeout(TOTALS_TIMEOUT, shared.call(|driver| Ok(driver.scheduler.totals()))).await;
        *latest = Some((Instant::now(), totals.ok().and_then(Result::ok)));
    }
    latest.as_ref()?.1.clone()
}

fn gauges<N: ToString>(
    label: &'static str,
    values: impl IntoIterator<Item = (N, f64)>,
) -> Labelled<Gauge<f64, AtomicU64>> {
    let family = Labelled::<Gauge<f64, _>>::default();
    values.into_iter().for_each(|(name, value)| _ = family.get_or_create(&[(label, name.to_string())]).set(value));
    family
}

fn register_state(registry: &mut Registry, totals: &Totals) {
    let by_state =
        |counts: &[(&str, usize)]| gauges("state", counts.iter().map(|(state, count)| (state, *count as f64)));
    let away = totals.away_nodes;
    let draining = totals.draining_nodes;
    let nodes = [("alive", totals.nodes - away - draining), ("away", away), ("draining", draining)];
    let groups =
        [("pending", totals.pending_groups), ("ready", totals.ready_groups), ("repairing", totals.repairing_groups)];
    let tasks = [("queued", totals.queued_tasks), ("in_flight", totals.tasks_in_flight)];
    registry.register("nodes", "Nodes", by_state(&nodes));
    registry.register("placement_groups", "Live placement groups", by_state(&groups));
    registry.register("tasks", "Unfinished tasks that the server holds", by_state(&tasks));
    for (name, help, value) in [
        ("actors", "Actors that have not ended", totals.actors),
        ("values", "Large arguments and results that owners need", totals.values),
        ("value_bytes", "The size of those, with each counted once", totals.value_bytes),
        ("owners", "Connected owners", totals.owners),
        ("jobs", "Jobs that are open or have unfinished tasks", totals.jobs),
        ("scheduling_keys", "Scheduling keys with a queue or a lease", totals.scheduling_keys),
        ("requests_over_quota", "Groups, actors and scheduling keys that a quota holds back", totals.over_quota),
        ("leases", "Leases", totals.leases),
        ("window_tasks", "The windows of all leases together", totals.windows),
    ] {
        registry.register(name, help, ConstGauge::new(value as i64));
    }
}

fn register_counts(registry: &mut Registry, Totals { counts, .. }: &Totals) {
    let finished = Labelled::<Counter>::default();
    let outcomes = [
        ("succeeded", counts.ended.succeeded),
        ("failed", counts.ended.failed),
        ("interrupted", counts.ended.interrupted),
    ];
    outcomes
        .into_iter()
        .for_each(|(name, count)| _ = finished.get_or_create(&[("outcome", name.into())]).inc_by(count));
    registry.register("tasks_finished", "Tasks that have reached a final state", finished);
    for (name, help, value) in [
        ("tasks_submitted", "Tasks that the server has taken", counts.submitted),
        ("tasks_retried", "Attempts that failed and were charged a retry", counts.retried),
        ("tasks_recalled", "Unstarted tasks that were taken back out of a pipeline", counts.recalled),
        ("leases_granted", "Leases that have begun", counts.leases_granted),
        ("nodes_lost", "Nodes that went without a goodbye", counts.nodes_lost),
        ("evictions", "Leases, groups and actors that were evicted for more urgent work", counts.evictions),
        ("out_of_memory", "Tasks and members of actors that were ended for lack of memory", counts.out_of_memory),
    ] {
        registry.register(name, help, ConstCounter::new(value));
    }
}

fn register_resources(registry: &mut Registry, Totals { total, free, unmet, .. }: &Totals) {
    // CPU, GPU and memory are reported even with no node, so that a cluster can be scaled up from nothing.
    let usual = [Resource::Cpu, Resource::Gpu, Resource::Memory];
    let shown = usual.iter().chain(total.keys().merge(unmet.keys())).unique().take(RESOURCES_SHOWN).collect_vec();
    let by_resource = |amount: &dyn Fn(&Resource) -> f64| {
        gauges("resource", shown.iter().map(|resource| (resource, amount(resource))))
    };
    let of = |sums: &BTreeMap<Resource, f64>, resource: &Resource| sums.get(resource).copied().unwrap_or(0.0);
    registry.register("resources_offered", "What the nodes offer", by_resource(&|resource| of(total, resource)));
    let used = by_resource(&|resource| of(total, resource) - of(free, resource));
    registry.register("resources_used", "What bundles and leases have booked", used);
    let unmet = by_resource(&|resource| of(unmet, resource));
    registry.register("resources_unmet", "What waiting groups and queued tasks would book if it were free", unmet);
}
