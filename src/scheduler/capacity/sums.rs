//! Amounts that are added up over many hosts, and can be larger than an `Amount` holds.

use std::collections::BTreeMap;

use smallvec::SmallVec;

use crate::model::{Amount, Resource, Resources};

/// The amounts are in steps of 1/10,000. A resource whose amount is 0 is left out.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Sums(SmallVec<(Resource, i128), 3>);

impl Sums {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn get(&self, resource: &Resource) -> i128 {
        self.position(resource).map_or(0, |position| self.0[position].1)
    }

    fn position(&self, resource: &Resource) -> Result<usize, usize> {
        self.0.binary_search_by(|(named, _)| named.cmp(resource))
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Resource, i128)> + Clone {
        self.0.iter().map(|(resource, steps)| (resource, *steps))
    }

    pub fn add_one(&mut self, resource: &Resource, steps: i128) {
        match self.position(resource) {
            Ok(position) if self.0[position].1 == -steps => _ = self.0.remove(position),
            Ok(position) => self.0[position].1 += steps,
            Err(position) if steps != 0 => self.0.insert(position, (resource.clone(), steps)),
            Err(_) => {}
        }
    }

    /// Adds `other`, `times` times. A negative number subtracts it.
    pub fn add(&mut self, other: &Self, times: i128) {
        other.iter().for_each(|(resource, steps)| self.add_one(resource, steps * times));
    }

    pub fn add_resources(&mut self, resources: &Resources, times: i128) {
        resources.iter().for_each(|(resource, amount)| self.add_one(resource, i128::from(amount.0) * times));
    }

    pub fn to_amounts(&self) -> BTreeMap<Resource, f64> {
        self.iter().map(|(resource, steps)| (resource.clone(), Amount::sum_to_f64(steps))).collect()
    }
}

impl From<&Resources> for Sums {
    fn from(resources: &Resources) -> Self {
        Self(resources.iter().map(|(resource, amount)| (resource.clone(), amount.0.into())).collect())
    }
}

impl From<&BTreeMap<Resource, i128>> for Sums {
    fn from(sums: &BTreeMap<Resource, i128>) -> Self {
        Self(sums.iter().map(|(resource, steps)| (resource.clone(), *steps)).collect())
    }
}
