//! Says why a demand does not fit a pool.

use std::borrow::Cow;

use itertools::Itertools;

use super::{Host, Hosts, Pool, QueueClass, View, Waiter, attempt::Search};
use crate::{
    model::{Amount, Bundle, Resource, Shortage, Strategy, WaitingKind, WaitingReason},
    scheduler::capacity::placement::{Capacity, Demand},
};

/// The explanation looks at no more than this many kinds of bundle.
const SHAPES_EXAMINED: usize = 32;

/// Says what is waiting and for which kind of host, so that the message can name them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Subject {
    Group,
    TaskOnNode,
    TaskInBundle,
    MemberOnNode,
    MemberInBundle,
}

impl Pool {
    /// Returns `None` unless the waiter is queued. `indexes` gives a group's index for each bundle of the demand.
    pub fn explain(&self, waiter: Waiter, subject: Subject, indexes: &[usize]) -> Option<WaitingReason> {
        let request = self.requests.get(&waiter)?;
        if self.holds.has(waiter) {
            return Some(WaitingKind::Preempting.because("waiting for the work that it has evicted to exit"));
        }
        if let Some(reason) = self.explain_quota(waiter).filter(|_| request.class == QueueClass::OverQuota) {
            // More quota would not help what fits nowhere.
            return self.refusal(&request.demand, subject, indexes).or(Some(reason));
        }
        let examiner = |view| Examiner::new(&self.hosts, &request.demand, view, subject, indexes);
        Some(match (&request.search, request.class) {
            (_, QueueClass::Infeasible) => examiner(View::TotalIgnoringClaims).reason(),
            (Search::Running { .. }, _) => WaitingKind::Searching.because("the fit is tight, and the search goes on"),
            (Search::GaveUp { .. }, _) => WaitingKind::SearchGaveUp
                .because("the search gave up without finding a fit, and runs again when capacity changes"),
            (Search::NotNeeded, _) => examiner(View::Free(self.requester(waiter))).reason(),
        })
    }

    /// Says why another demand would not fit at the waiter's position in the queue.
    pub fn explain_instead(&self, waiter: Waiter, demand: &Demand, subject: Subject) -> WaitingReason {
        Examiner::new(&self.hosts, demand, View::Free(self.requester(waiter)), subject, &[]).reason()
    }

    /// Why the demand would not fit even if the hosts were idle, if there is proof of that.
    pub fn refusal(&self, demand: &Demand, subject: Subject, indexes: &[usize]) -> Option<WaitingReason> {
        self.is_infeasible(demand)
            .then(|| Examiner::new(&self.hosts, demand, View::TotalIgnoringClaims, subject, indexes).reason())
    }
}

struct Examiner<'a> {
    all: &'a Hosts,
    offers: Vec<(&'a Host, Cow<'a, Capacity>)>,
    demand: &'a Demand,
    kind: WaitingKind,
    subject: Subject,
    indexes: &'a [usize],
}

impl<'a> Examiner<'a> {
    fn new(all: &'a Hosts, demand: &'a Demand, view: View, subject: Subject, indexes: &'a [usize]) -> Self {
        let offers =
            all.iter().filter_map(|(slot, host)| Some((host, Hosts::offer(slot, host, demand, view)?))).collect();
        let kind =
            if matches!(view, View::TotalIgnoringClaims) { WaitingKind::Infeasible } else { WaitingKind::Capacity };
        Self { all, offers, demand, kind, subject, indexes }
    }

    fn is_in_group(&self) -> bool {
        matches!(self.subject, Subject::TaskInBundle | Subject::MemberInBundle)
    }

    fn host(&self) -> &'static str {
        if self.is_in_group() { "bundle" } else { "node" }
    }

    fn unit(&self) -> &'static str {
        if matches!(self.subject, Subject::MemberOnNode | Subject::MemberInBundle) { "the actor" } else { "a task" }
    }

    /// Returns " free" or "", to put after an amount.
    fn free(&self) -> &'static str {
        if self.kind == WaitingKind::Capacity { " free" } else { "" }
    }

    fn reason(&self) -> WaitingReason {
        let mut shapes = self.demand.shapes.iter().take(SHAPES_EXAMINED);
        let single = shapes.find_map(|shape| {
            let index = self.indexes.get(shape.members[0] as usize).map(|index| *index as u32);
            let who = index.map_or(self.unit().into(), |index| format!("bundle {index}"));
            Some(WaitingReason { bundle_index: index, ..self.examine_one(&who, &shape.bundle)? })
        });
        let mut reason = single.unwrap_or_else(|| self.examine_together());
        let opening = if self.kind == WaitingKind::Capacity { "waiting for capacity" } else { "cannot fit" };
        reason.message = format!("{opening}: {}", reason.message);
        reason
    }

    fn examine_one(&self, who: &str, bundle: &Bundle) -> Option<WaitingReason> {
        let host = self.host();
        let free = self.free();
        let offers = self.offers.iter().filter(|(host, _)| bundle.selector.matches(&host.spec.labels));
        let offers = offers.map(|(_, capacity)| capacity).collect_vec();
        if offers.is_empty() {
            return Some(self.kind.because(self.why_no_host(who, bundle)));
        }
        if offers.iter().any(|capacity| capacity.fit(&bundle.resources).is_some()) {
            return None;
        }
        let short = bundle.resources.iter().find_map(|(resource, needed)| {
            let most = offers.iter().map(|capacity| usable(capacity, resource, needed)).max()?;
            (most < needed).then(|| Shortage {
                resource: resource.clone(),
                needed: needed.to_f64(),
                available: most.to_f64(),
            })
        });
        let Some(shortage) = short else {
            return Some(
                self.kind.because(format!("{who} needs {}, and no {host} has all of that{free}", bundle.resources)),
            );
        };
        let (needed, available) = shown(&shortage);
        let message = match (self.demand.only_host.filter(|_| self.is_in_group()), self.kind) {
            (Some(index), _) => format!("{who} needs {needed}, and bundle {index} has {available}{free}"),
            (None, WaitingKind::Capacity) => {
                format!("{who} needs {needed} on one {host}, and the most free is {available}")
            }
            (None, _)
                if let Resource::Custom(name) = &shortage.resource
                    && shortage.available == 0.0 =>
            {
                format!("{who} needs {needed} on one {host}, and the largest has 0: none has a resource named {name:?}")
            }
            (None, _) => format!("{who} needs {needed} on one {host}, and the largest has {available}"),
        };
        Some(WaitingReason { shortage: Some(shortage), ..self.kind.because(message) })
    }

    fn why_no_host(&self, who: &str, bundle: &Bundle) -> String {
        let nodes = || self.all.iter().map(|(_, host)| &host.spec);
        let host = self.host();
        let place = if self.is_in_group() { "node of the group" } else { "node" };
        match (&self.demand.handler, &self.demand.same_label) {
            _ if self.all.len() == 0 => format!("there is no {host}; start one with `billet agent`"),
            (Some(name), _) if !nodes().any(|node| node.handlers.contains(name)) => {
                let offered = nodes().flat_map(|node| &node.handlers).map(String::as_str).unique().take(8).sorted();
                explain_missing_handler(place, name, &offered.collect_vec())
            }
            (_, Some(key)) if !nodes().any(|node| node.labels.contains_key(key)) => {
                format!("no node has the label {key:?}")
            }
            _ if !nodes().any(|node| bundle.selector.matches(&node.labels)) => {
                format!("{who} needs labels that match \"{}\", and no {place} has them", bundle.selector)
            }
            _ if self.demand.strategy == Strategy::StrictSpread && !self.demand.avoided.is_empty() => {
                format!(
                    "STRICT_SPREAD needs another node for {who}, and the group is already on each that it could use"
                )
            }
            _ => format!("every {host} that {who} could use is away, draining or ruled out"),
        }
    }

    fn examine_together(&self) -> WaitingReason {
        let demand = self.demand;
        let host = self.host();
        let free = self.free();
        let who =
            format!("the {} {}", demand.bundles, if self.subject == Subject::Group { "bundles" } else { "ranks" });
        let fitting = self.offers.iter().filter(|(_, capacity)| capacity.amounts.covers(&demand.floor)).count();
        if demand.bundles == 1 {
            return self.kind.because("others are ahead in line");
        }
        if demand.strategy == Strategy::StrictSpread && fitting < demand.bundles {
            let first = demand.floor.iter().next().map(|(resource, _)| resource.clone());
            let shortage = first.map(|resource| self.sum_up(&resource, demand.total[&resource]));
            let message = format!("STRICT_SPREAD needs a node for each of {who}, and {fitting} could take one");
            return WaitingReason { shortage, ..self.kind.because(message) };
        }
        let mut sums = demand.total.iter().map(|(resource, needed)| self.sum_up(resource, *needed));
        if let Some(shortage) = sums.clone().find(|sum| sum.available < sum.needed) {
            let (needed, available) = shown(&shortage);
            let message = match demand.strategy {
                Strategy::StrictPack => {
                    format!("STRICT_PACK needs {needed} on one node, and the most{free} is {available}")
                }
                _ => format!("{who} need {needed} in all, and the {host}s have {available}{free}"),
            };
            return WaitingReason { shortage: Some(shortage), ..self.kind.because(message) };
        }
        let within = demand.same_label.as_ref().map_or(String::new(), |key| format!(" within one value of {key:?}"));
        let gpus = if demand.total.contains_key(&Resource::Gpu) { " and their GPUs" } else { "" };
        let message = format!(
            "each of {who} fits alone, but not all together on the {host}s{gpus}{within} under {}",
            demand.strategy
        );
        WaitingReason {
            shortage: sums.next().filter(|_| self.kind == WaitingKind::Capacity),
            ..self.kind.because(message)
        }
    }

    fn sum_up(&self, resource: &Resource, needed: i128) -> Shortage {
        let amounts = self.offers.iter().map(|(_, capacity)| i128::from(capacity.amounts.get(resource).0.max(0)));
        let available =
            if self.demand.strategy == Strategy::StrictPack { amounts.max().unwrap_or(0) } else { amounts.sum() };
        Shortage {
            resource: resource.clone(),
            needed: Amount::sum_to_f64(needed),
            available: Amount::sum_to_f64(available),
        }
    }
}

fn explain_missing_handler(place: &str, name: &str, offered: &[&str]) -> String {
    fn python_version(handler: &str) -> Option<&str> {
        handler.strip_prefix("python").filter(|version| version.starts_with("3."))
    }
    match (python_version(name), offered.iter().filter_map(|handler| python_version(handler)).join(" and ")) {
        (Some(wanted), others) if others.is_empty() => {
            format!("no {place} has Python {wanted}; start an agent from an environment with billet, or pass --python")
        }
        (Some(wanted), others) => format!("no {place} has Python {wanted}, only {others}; the versions must match"),
        (None, _) if offered.is_empty() => format!("no {place} has the handler {name:?}"),
        (None, _) => format!("no {place} has the handler {name:?}, only {}", offered.join(", ")),
    }
}

/// How much of a resource one bundle could get. It can have several whole GPUs, or a fraction of one.
fn usable(capacity: &Capacity, resource: &Resource, needed: Amount) -> Amount {
    let devices = capacity.devices.iter().map(|left| Amount(i64::from(*left).max(0)));
    match resource {
        Resource::Gpu if needed <= Amount::ONE => devices.max().unwrap_or_default(),
        Resource::Gpu => Amount(devices.filter(|left| *left == Amount::ONE).map(|left| left.0).sum()),
        _ => capacity.amounts.get(resource).max(Amount::ZERO),
    }
}

fn shown(Shortage { resource, needed, available }: &Shortage) -> (String, String) {
    let plural = if *needed > 1.0 && matches!(resource, Resource::Cpu | Resource::Gpu) { "s" } else { "" };
    (format!("{} {resource}{plural}", resource.show(*needed)), resource.show(*available))
}
