//! Resources and their amounts, in exact steps of 1/10,000.

use std::{fmt, str::FromStr};

use bytesize::ByteSize;
use itertools::Itertools;
use smallvec::SmallVec;
use smol_str::SmolStr;

use super::{Error, Result, limits};

/// Positions in a node's list of GPUs.
pub type Devices = SmallVec<u16, 8>;

/// A kind of resource.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Resource {
    Cpu,
    Gpu,
    /// In bytes.
    Memory,
    /// A short name is held inline, so that a look at thousands of nodes does not miss the cache for each name.
    Custom(SmolStr),
}

impl Resource {
    /// An amount of this resource, as people write it.
    pub fn show(&self, amount: f64) -> String {
        match self {
            Self::Memory => ByteSize(amount as u64).to_string().replace(' ', ""),
            _ => amount.to_string(),
        }
    }
}

impl FromStr for Resource {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        limits::check_name("resource name", name)?;
        Ok(match name.to_ascii_lowercase().as_str() {
            blank if blank.trim().is_empty() => return Err(Error::invalid("a resource has no name")),
            "cpu" => Self::Cpu,
            "gpu" => Self::Gpu,
            "memory" => Self::Memory,
            _ => Self::Custom(name.into()),
        })
    }
}

impl fmt::Display for Resource {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Cpu => "CPU",
            Self::Gpu => "GPU",
            Self::Memory => "memory",
            Self::Custom(name) => name,
        })
    }
}

/// An amount in steps of 1/10,000. It is signed, since more can be claimed than is free.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Amount(pub i64);

impl Amount {
    pub const ZERO: Self = Self(0);
    pub const ONE: Self = Self(10_000);
    /// This is about 90 TiB of memory, and leaves room to add and subtract without overflow.
    const MOST: f64 = 1e14;

    /// Refuses what is negative, not finite, too large or too fine.
    pub fn new(value: f64) -> Result<Self> {
        if !(0.0..=Self::MOST).contains(&value) {
            return Err(Error::invalid(format!("the amount {value} is not a number from 0 to {:e}", Self::MOST)));
        }
        let steps = value.fract() * Self::ONE.0 as f64;
        let amount = Self(value.trunc() as i64 * Self::ONE.0 + steps.round() as i64);
        // The tolerance allows for the error of binary fractions, which grows with the value.
        let tolerance = 1e-6 + value * f64::EPSILON * Self::ONE.0 as f64;
        if (steps - steps.round()).abs() > tolerance || (amount == Self::ZERO && value > 0.0) {
            return Err(Error::invalid(format!("the amount {value} is finer than the smallest step, 0.0001")));
        }
        Ok(amount)
    }

    pub fn to_f64(self) -> f64 {
        match self.0 % Self::ONE.0 {
            0 => (self.0 / Self::ONE.0) as f64,
            _ => self.0 as f64 / Self::ONE.0 as f64,
        }
    }

    /// Converts a sum of steps, which may be too large for an `Amount`.
    pub(crate) fn sum_to_f64(steps: i128) -> f64 {
        steps as f64 / Self::ONE.0 as f64
    }

    /// Rounds a sum or difference of amounts to the nearest step.
    pub(crate) fn rounded(value: f64) -> f64 {
        Self::sum_to_f64((value * Self::ONE.0 as f64).round() as i128)
    }

    /// The least whole number that is no smaller.
    pub fn ceiling(self) -> usize {
        self.0.unsigned_abs().div_ceil(Self::ONE.0.unsigned_abs()) as usize
    }
}

/// CPU, GPU and memory, or any other three, need no allocation.
const USUAL_KINDS: usize = 3;

/// Amounts by resource. Written `CPU=2,GPU=0.5,memory=4Gi`.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Resources(SmallVec<(Resource, Amount), USUAL_KINDS>);

impl Resources {
    /// Validates names and amounts.
    pub fn new<N: AsRef<str>>(amounts: impl IntoIterator<Item = (N, f64)>) -> Result<Self> {
        let mut resources = Self::default();
        for (name, value) in amounts {
            let resource: Resource = name.as_ref().parse()?;
            let amount = Amount::new(value).map_err(|error| error.within(&resource))?;
            if resource == Resource::Gpu && amount > Amount::ONE && value.fract() != 0.0 {
                return Err(Error::invalid(format!("GPU={value}: more than one GPU must be a whole number")));
            }
            if resources.names(&resource) {
                return Err(Error::invalid(format!("{resource} is given twice")));
            }
            resources.set(resource, amount);
            limits::check("kinds of resource", resources.0.len(), limits::MAP_ENTRIES)?;
        }
        Ok(resources)
    }

    pub fn of(resource: Resource, amount: Amount) -> Self {
        Self(SmallVec::from_iter([(resource, amount)]))
    }

    /// Whether it names nothing, not even an amount of 0.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn names(&self, resource: &Resource) -> bool {
        self.0.iter().any(|(named, _)| named == resource)
    }

    pub fn get(&self, resource: &Resource) -> Amount {
        self.0.iter().find(|(named, _)| named == resource).map_or(Amount::ZERO, |(_, amount)| *amount)
    }

    pub fn set(&mut self, resource: Resource, amount: Amount) {
        match self.0.binary_search_by(|(named, _)| named.cmp(&resource)) {
            Ok(position) => self.0[position].1 = amount,
            Err(position) => self.0.insert(position, (resource, amount)),
        }
    }

    /// Everything that it names, amounts of 0 included.
    pub fn named(&self) -> impl Iterator<Item = (&Resource, Amount)> {
        self.0.iter().map(|(resource, amount)| (resource, *amount))
    }

    /// The amounts above 0.
    pub fn iter(&self) -> impl Iterator<Item = (&Resource, Amount)> {
        self.named().filter(|(_, amount)| *amount > Amount::ZERO)
    }

    pub fn has(&self, resource: &Resource) -> bool {
        self.get(resource) > Amount::ZERO
    }

    /// How much of each of its GPUs this takes: a fraction, or else all.
    pub(crate) fn share_of_each_gpu(&self) -> Amount {
        self.get(&Resource::Gpu).min(Amount::ONE)
    }

    pub(crate) fn memory_bytes(&self) -> u64 {
        self.get(&Resource::Memory).to_f64() as u64
    }

    pub fn covers(&self, need: &Self) -> bool {
        need.iter().all(|(resource, amount)| self.get(resource) >= amount)
    }

    /// Adds `other`, `times` times. A negative number subtracts it.
    pub fn add(&mut self, other: &Self, times: i64) {
        for (resource, amount) in other.iter() {
            let sum = self.get(resource).0.saturating_add(amount.0.saturating_mul(times));
            self.set(resource.clone(), Amount(sum));
        }
    }

    /// The smaller amount of each resource that both have.
    pub fn common(&self, other: &Self) -> Self {
        let least = self.iter().map(|(resource, amount)| (resource.clone(), amount.min(other.get(resource))));
        Self(least.filter(|(_, amount)| *amount > Amount::ZERO).collect())
    }

    /// Returns a copy without amounts of 0, so that equal needs compare equal.
    pub fn trimmed(&self) -> Self {
        self.common(self)
    }
}

impl FromStr for Resources {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::new(text.split(',').map(parse_amount).collect::<Result<Vec<_>>>()?)
    }
}

fn parse_amount(text: &str) -> Result<(&str, f64)> {
    let malformed = || Error::invalid(format!("{text:?} is not NAME=AMOUNT, as in CPU=2,GPU=0.5,memory=4Gi"));
    let (name, value) = text.split_once('=').ok_or_else(malformed)?;
    let name = name.trim();
    let value = value.trim();
    let number = match (value.parse(), name.parse()?) {
        (Ok(number), _) => number,
        (Err(_), Resource::Memory) => value.parse::<ByteSize>().map_err(|_| malformed())?.as_u64() as f64,
        (Err(_), _) => return Err(malformed()),
    };
    Ok((name, number))
}

impl fmt::Display for Resources {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let amounts = self.named().map(|(resource, amount)| format!("{resource}={}", resource.show(amount.to_f64())));
        write!(f, "{}", amounts.format(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn well_known_names_ignore_case_and_memory_takes_units() {
        let resources: Resources = "gpu=0.5, Cpu=2,MEMORY=4Gi,fpga=1".parse().unwrap();
        assert_eq!(resources.to_string(), "CPU=2,GPU=0.5,memory=4.0GiB,fpga=1");
        assert_eq!(resources.get(&Resource::Memory).to_f64(), 4_294_967_296.0);
    }

    #[test]
    fn every_step_survives_a_round_trip_through_a_double() {
        for steps in (0..30_000).chain(123_456_789_000..123_456_799_000).chain([999_999_999_999_990_000]) {
            assert_eq!(Amount::new(Amount(steps).to_f64()), Ok(Amount(steps)));
        }
    }

    #[test]
    fn bad_amounts_are_refused() {
        for text in ["CPU=-4", "CPU=NaN", "CPU=inf", "CPU=0.00001", "CPU=1e-30", "=1", "GPU=1.5", "CPU", "cpu=1,CPU=2"]
        {
            assert!(text.parse::<Resources>().is_err(), "{text}");
        }
    }
}
