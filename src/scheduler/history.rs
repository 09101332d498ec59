//! The latest finished jobs and events.
//!
//! They are stored once in each tick, and before anybody reads them. So no task waits for a write of the history, and a
//! crash loses nothing of it that somebody has seen.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::Effects;
use crate::model::{
    JobId,
    history::{Chunk, Event},
    limits,
    records::Record,
    views::JobView,
};

#[derive(Default)]
pub struct History {
    jobs: Log<JobView>,
    events: Log<Event>,
}

impl History {
    pub fn add_job(&mut self, job: JobView) {
        self.jobs.push(job);
    }

    pub fn add_event(&mut self, event: Event) {
        self.events.push(event);
    }

    pub fn remove_job(&mut self, id: JobId) {
        self.jobs.remove(|job| job.id == id);
    }

    /// The oldest comes first.
    pub fn jobs(&self) -> impl DoubleEndedIterator<Item = &JobView> {
        self.jobs.iter()
    }

    /// The oldest comes first.
    pub fn events(&self) -> impl DoubleEndedIterator<Item = &Event> {
        self.events.iter()
    }

    pub fn job(&self, id: JobId) -> Option<&JobView> {
        self.jobs().rfind(|job| job.id == id)
    }

    pub fn restore_jobs(&mut self, chunk: Chunk<JobView>) {
        self.jobs.chunks.insert(chunk.number, chunk.entries);
    }

    pub fn restore_events(&mut self, chunk: Chunk<Event>) {
        self.events.chunks.insert(chunk.number, chunk.entries);
    }

    pub fn store(&mut self, effects: &mut Effects) {
        let jobs = self.jobs.take_changed().map(Record::FinishedJobs);
        for record in jobs.chain(self.events.take_changed().map(Record::Events)) {
            effects.put(record);
        }
    }
}

/// A list that drops its oldest chunk when it needs a new one.
struct Log<T> {
    chunks: BTreeMap<u64, Arc<Vec<T>>>,
    changed: BTreeSet<u64>,
}

impl<T> Default for Log<T> {
    fn default() -> Self {
        Self { chunks: BTreeMap::new(), changed: BTreeSet::new() }
    }
}

impl<T: Clone> Log<T> {
    fn iter(&self) -> impl DoubleEndedIterator<Item = &T> {
        self.chunks.values().flat_map(|entries| entries.iter())
    }

    fn push(&mut self, entry: T) {
        let last = self.chunks.last_key_value();
        let number = last.map_or(0, |(number, it)| number + u64::from(it.len() >= limits::HISTORY_CHUNK_ENTRIES));
        Arc::make_mut(self.chunks.entry(number).or_default()).push(entry);
        self.changed.insert(number);
        while let Some(oldest) =
            self.chunks.first_entry().filter(|it| number - it.key() >= limits::HISTORY_CHUNKS as u64)
        {
            self.changed.remove(&oldest.remove_entry().0);
        }
    }

    fn remove(&mut self, is_unwanted: impl Fn(&T) -> bool) {
        for (number, entries) in self.chunks.iter_mut().filter(|(_, entries)| entries.iter().any(&is_unwanted)) {
            Arc::make_mut(entries).retain(|entry| !is_unwanted(entry));
            self.changed.insert(*number);
        }
    }

    fn take_changed(&mut self) -> impl Iterator<Item = Chunk<T>> {
        std::mem::take(&mut self.changed)
            .into_iter()
            .map(|number| Chunk { number, entries: self.chunks[&number].clone() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_million_entries_take_no_more_room_than_a_thousand() {
        let (mut log, mut store) = (Log::default(), BTreeMap::new());
        for entry in 0..1_000_000 {
            log.push(entry);
            if entry % 1777 == 0 || entry == 999_999 {
                store.extend(log.take_changed().map(|chunk| (chunk.place(), chunk)));
            }
        }
        assert!(log.iter().copied().eq(999_000..1_000_000));
        let stored: BTreeMap<_, _> = store.into_values().map(|chunk| (chunk.number, chunk.entries)).collect();
        assert_eq!(stored, log.chunks);
    }
}
