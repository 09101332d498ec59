//! Finds groups or actors by name and by request id, and keeps the records of the latest removed ones.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
};

use rustc_hash::FxHashMap;

use crate::model::{Error, ErrorKind, Id, Outcome, Reference, Result, limits};

/// Removed records are forgotten this many at a time, which makes most commits cheaper.
const FORGOTTEN_AT_ONCE: usize = 100;

/// A record that create-or-get can find.
pub trait Entry {
    type Id: Id;

    fn id(&self) -> Self::Id;
    /// The namespace and the name, which may be empty.
    fn name(&self) -> (&str, &str);
    fn request_id(&self) -> Option<&str>;
    fn has_freed_name(&self) -> bool;
}

pub struct Directory<E: Entry> {
    /// The latest record of each name and namespace, live or removed.
    names: BTreeMap<(String, String), E::Id>,
    removed: FxHashMap<E::Id, Arc<E>>,
    removal_order: VecDeque<E::Id>,
    /// The answer to each request, to give again if it is repeated. A creation is kept as long as its record.
    outcomes: FxHashMap<String, (E::Id, Outcome)>,
    /// The requests that created nothing, oldest first. Only the latest are kept.
    other_requests: VecDeque<String>,
}

impl<E: Entry> Default for Directory<E> {
    fn default() -> Self {
        Self {
            names: Default::default(),
            removed: Default::default(),
            removal_order: Default::default(),
            outcomes: Default::default(),
            other_requests: Default::default(),
        }
    }
}

fn name_of(record: &impl Entry) -> Option<(String, String)> {
    let (namespace, name) = record.name();
    (!name.is_empty()).then(|| (name.into(), namespace.into()))
}

fn not_found(reference: &Reference<impl Id>) -> Error {
    ErrorKind::NotFound.because(format!("there is no {reference}"))
}

impl<E: Entry> Directory<E> {
    /// Finds removed records too. A name gives the latest that had it. `live` looks up a record that is not removed.
    pub fn find<'a>(
        &'a self,
        reference: &Reference<E::Id>,
        live: impl Fn(E::Id) -> Option<&'a Arc<E>>,
    ) -> Result<&'a Arc<E>> {
        self.look_up(reference, &live).ok_or_else(|| {
            let Reference::Name { name, .. } = reference else { return not_found(reference) };
            let other = self.with_name(name, &live).next();
            let hint =
                other.map_or(String::new(), |it| format!("; the namespace {:?} has one of that name", it.name().0));
            ErrorKind::NotFound.because(format!("{}{hint}", not_found(reference)))
        })
    }

    fn look_up<'a>(
        &'a self,
        reference: &Reference<E::Id>,
        live: impl Fn(E::Id) -> Option<&'a Arc<E>>,
    ) -> Option<&'a Arc<E>> {
        let id = match reference {
            Reference::Id(id) => *id,
            Reference::Name { name, namespace } => *self.names.get(&(name.clone(), namespace.clone()))?,
        };
        live(id).or_else(|| self.removed.get(&id))
    }

    /// Lists the live records that have this name, in any namespace.
    pub fn with_name<'a>(
        &'a self,
        name: &str,
        live: impl Fn(E::Id) -> Option<&'a Arc<E>>,
    ) -> impl Iterator<Item = &'a Arc<E>> {
        let from_name = self.names.range((name.to_owned(), String::new())..);
        from_name.take_while(move |((other, _), _)| other == name).filter_map(move |(_, id)| live(*id))
    }

    /// Like `find`, but a record that has freed its name is found only by its id.
    pub fn get<'a>(
        &'a self,
        reference: &Reference<E::Id>,
        live: impl Fn(E::Id) -> Option<&'a Arc<E>>,
    ) -> Result<&'a Arc<E>> {
        let record = self.find(reference, live)?;
        let is_by_name = matches!(reference, Reference::Name { .. });
        if is_by_name && record.has_freed_name() { Err(not_found(reference)) } else { Ok(record) }
    }

    /// Finds the record that has this name. Fails if `difference` says how a request differs from it.
    pub fn existing<'a>(
        &'a self,
        (namespace, name): (&str, &str),
        live: impl Fn(E::Id) -> Option<&'a Arc<E>>,
        difference: impl FnOnce(&E) -> Option<String>,
    ) -> Result<Option<(E::Id, Outcome)>> {
        if name.is_empty() {
            return Ok(None);
        }
        let name = Reference::Name { namespace: namespace.into(), name: name.into() };
        let Some(existing) = self.look_up(&name, live).filter(|record| !record.has_freed_name()) else {
            return Ok(None);
        };
        match difference(existing) {
            None => Ok(Some((existing.id(), Outcome::Existing))),
            Some(difference) => Err(ErrorKind::ShapeMismatch
                .because(format!("{name} exists with another shape: {difference}; remove it or use another name"))),
        }
    }

    pub fn outcome_of(&self, request_id: &str) -> Option<(E::Id, Outcome)> {
        self.outcomes.get(request_id).copied()
    }

    /// Gives a repeated request its first answer. Any other gets `found`, which is then remembered.
    pub fn answer(
        &mut self,
        request_id: Option<&str>,
        found: Result<Option<(E::Id, Outcome)>>,
    ) -> Result<Option<(E::Id, Outcome)>> {
        let Some(request_id) = request_id else { return found };
        if let Some(first_answer) = self.outcome_of(request_id) {
            return Ok(Some(first_answer));
        }
        if let Ok(Some(answer)) = found {
            self.outcomes.insert(request_id.into(), answer);
            self.other_requests.push_back(request_id.into());
        }
        if self.other_requests.len() > limits::REMOVED_GROUPS
            && let Some(oldest) = self.other_requests.pop_front()
        {
            self.outcomes.remove(&oldest);
        }
        found
    }

    pub fn add(&mut self, record: &E) {
        if let Some(name) = name_of(record) {
            self.names.insert(name, record.id());
        }
        if let Some(request_id) = record.request_id() {
            self.outcomes.insert(request_id.into(), (record.id(), Outcome::Created));
        }
    }

    pub fn keep_removed(&mut self, record: Arc<E>) {
        self.removal_order.push_back(record.id());
        self.removed.insert(record.id(), record);
    }

    /// Forgets the oldest removed records if there are too many, and returns their ids.
    pub fn forget_excess(&mut self) -> Vec<E::Id> {
        let excess = self.removal_order.len().saturating_sub(limits::REMOVED_GROUPS);
        if excess < FORGOTTEN_AT_ONCE {
            return Vec::new();
        }
        let forgotten: Vec<_> = self.removal_order.drain(..excess).collect();
        for record in forgotten.iter().filter_map(|id| self.removed.remove(id)) {
            if let Some(request_id) = record.request_id() {
                self.outcomes.remove(request_id);
            }
            if let Some(name) = name_of(&*record).filter(|name| self.names.get(name) == Some(&record.id())) {
                self.names.remove(&name);
            }
        }
        forgotten
    }
}
