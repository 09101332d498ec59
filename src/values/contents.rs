//! The values that a store has, and the order in which they leave its memory.

use std::{collections::BTreeMap, fs::File, sync::Arc};

use rustc_hash::FxHashMap;

use super::disk::Extent;
use crate::model::{ValueId, ValueRef, value_messages::FromValueStore};

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    /// It was made here, and its owner may not have heard of it yet. The server would take it for unwanted.
    New,
    Kept,
    /// Another store keeps it.
    Spare,
}

/// A value is in memory, on the disk, or both.
#[derive(Clone)]
pub struct Entry {
    pub value: ValueRef,
    pub role: Role,
    pub memory: Option<Arc<File>>,
    pub extent: Option<Arc<Extent>>,
}

impl Entry {
    pub fn announcement(&self) -> Option<FromValueStore> {
        let is_kept = self.role == Role::Kept;
        (self.role != Role::New).then_some(FromValueStore::Holds { value: self.value, is_kept })
    }
}

/// Spare copies go first, and then the values that were used least recently.
type Rank = (bool, u64);

#[derive(Default)]
pub struct Contents {
    entries: FxHashMap<ValueId, (Entry, Rank)>,
    in_memory: BTreeMap<Rank, ValueId>,
    memory_bytes: u64,
    /// How many of the entries are not spare.
    kept: usize,
    uses: u64,
}

impl Contents {
    pub fn memory_bytes(&self) -> u64 {
        self.memory_bytes
    }

    pub fn count_in_memory(&self) -> usize {
        self.in_memory.len()
    }

    pub fn keeps_any(&self) -> bool {
        self.kept > 0
    }

    pub fn get(&self, id: ValueId) -> Option<&Entry> {
        self.entries.get(&id).map(|(entry, _)| entry)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Entry> {
        self.entries.values().map(|(entry, _)| entry)
    }

    /// The next value to leave memory.
    pub fn victim(&self) -> Option<&Entry> {
        self.get(*self.in_memory.values().next()?)
    }

    pub fn insert(&mut self, entry: Entry) {
        self.remove(entry.value.id);
        self.uses += 1;
        let rank = (entry.role != Role::Spare, self.uses);
        if entry.memory.is_some() {
            self.in_memory.insert(rank, entry.value.id);
            self.memory_bytes += entry.value.size;
        }
        self.kept += usize::from(rank.0);
        self.entries.insert(entry.value.id, (entry, rank));
    }

    pub fn remove(&mut self, id: ValueId) -> Option<Entry> {
        let (entry, rank) = self.entries.remove(&id)?;
        if self.in_memory.remove(&rank).is_some() {
            self.memory_bytes -= entry.value.size;
        }
        self.kept -= usize::from(rank.0);
        Some(entry)
    }

    /// Changes an entry, which counts as a use of it.
    pub fn change<T>(&mut self, id: ValueId, change: impl FnOnce(&mut Entry) -> T) -> Option<T> {
        let mut entry = self.remove(id)?;
        let outcome = change(&mut entry);
        self.insert(entry);
        Some(outcome)
    }
}
