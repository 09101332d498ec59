//! The copies of one value, and the choice of the one that a store should get its own from.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use crate::model::Location;

/// A store passes a value on while it is still receiving it, so one more hop costs far less than sharing a sender's
/// link. A few receivers therefore form a chain, and many a tree.
const HOPS_FOR_A_SHARED_LINK: usize = 8;
/// An owner may be far from the cluster, so a node is the better source.
const HOPS_FOR_AN_OWNER: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CopyState {
    /// Its store holds on to it until it is told to drop it.
    Kept,
    /// Its store may drop it to make room.
    Spare,
    Arriving {
        from: Location,
    },
}

#[derive(Default)]
pub struct Copies(pub BTreeMap<Location, CopyState>);

impl Copies {
    pub fn at(&self, wanted: CopyState) -> impl Iterator<Item = Location> {
        self.0.iter().filter(move |(_, copy)| **copy == wanted).map(|(location, _)| *location)
    }

    pub fn has_whole(&self) -> bool {
        self.0.values().any(|copy| matches!(copy, CopyState::Kept | CopyState::Spare))
    }

    pub fn source_of(&self, receiver: Location) -> Option<Location> {
        if let CopyState::Arriving { from } = self.0.get(&receiver)? { Some(*from) } else { None }
    }

    /// Returns the best source among the stores that are connected.
    pub fn choose_source(&self, receiver: Location, is_connected: impl Fn(Location) -> bool) -> Option<Location> {
        let mut receivers = FxHashMap::<Location, usize>::default();
        for source in self.0.keys().filter(|it| **it != receiver).filter_map(|it| self.source_of(*it)) {
            *receivers.entry(source).or_default() += 1;
        }
        let cost = |source: Location| {
            let sharing = receivers.get(&source).copied().unwrap_or(0) * HOPS_FOR_A_SHARED_LINK;
            let distance = if matches!(source, Location::Owner(_)) { HOPS_FOR_AN_OWNER } else { 0 };
            Some((self.hops(source, receiver)? + sharing + distance, source))
        };
        self.0.keys().copied().filter(|source| is_connected(*source)).filter_map(cost).min().map(|(_, source)| source)
    }

    /// Counts the transfers between a whole copy and the source. Returns `None` if they are broken, or pass through the
    /// receiver, which would then wait for itself.
    fn hops(&self, mut source: Location, receiver: Location) -> Option<usize> {
        for hops in 0..self.0.len() {
            match self.0.get(&source).filter(|_| source != receiver)? {
                CopyState::Arriving { from } => source = *from,
                CopyState::Kept | CopyState::Spare => return Some(hops),
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::*;
    use crate::model::NodeId;

    fn broadcast(receivers: u64) -> Copies {
        let mut copies = Copies([(Location::Node(NodeId(0)), CopyState::Kept)].into());
        for receiver in (1..=receivers).map(|number| Location::Node(NodeId(number))) {
            let from = copies.choose_source(receiver, |_| true).unwrap();
            copies.0.insert(receiver, CopyState::Arriving { from });
        }
        copies
    }

    #[test]
    fn a_broadcast_is_a_tree_in_which_nobody_sends_often() {
        for (receivers, most_sends, most_hops) in [(8, 1, 8), (1000, 5, 32)] {
            let copies = broadcast(receivers);
            let sends = copies.0.keys().filter_map(|it| copies.source_of(*it)).counts().into_values().max();
            let hops = copies.0.keys().map(|it| copies.hops(*it, Location::Node(NodeId(u64::MAX))).unwrap()).max();
            assert!(sends <= Some(most_sends) && hops <= Some(most_hops), "{sends:?} sends and {hops:?} hops");
        }
    }

    #[test]
    fn a_receiver_is_never_sent_to_one_that_receives_from_it() {
        let first = Location::Node(NodeId(0));
        assert_eq!(broadcast(8).choose_source(Location::Node(NodeId(1)), |source| source != first), None);
    }
}
