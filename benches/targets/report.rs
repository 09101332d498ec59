//! Samples, targets, and how they are printed.

use std::fmt;

use parking_lot::Mutex;

pub const ROUNDS: usize = 5;

/// The targets that this run has missed or could not measure.
static SHORTFALLS: Mutex<Vec<String>> = Mutex::new(Vec::new());

#[derive(Default)]
pub struct Samples(Vec<f64>);

impl FromIterator<f64> for Samples {
    fn from_iter<I: IntoIterator<Item = f64>>(samples: I) -> Self {
        Self(itertools::Itertools::sorted_by(samples.into_iter(), f64::total_cmp).collect())
    }
}

impl Samples {
    pub fn add(&mut self, sample: f64) {
        self.0.insert(self.0.partition_point(|other| *other < sample), sample);
    }

    pub fn percentile(&self, percent: usize) -> Option<f64> {
        self.0.get((self.0.len() * percent / 100).min(self.0.len().checked_sub(1)?)).copied()
    }

    /// Prints a line and returns the median. A peer that is not there has no samples, and says so.
    pub fn print(&self, name: &str, unit: &str) -> Option<f64> {
        match [50, 0, 100].map(|percent| self.percentile(percent).map(number)) {
            [Some(median), Some(least), Some(most)] => println!("{name:<66} {median:>10} {unit} [{least}, {most}]"),
            _ => println!("{name:<66} not measured; use benches/run"),
        }
        self.percentile(50)
    }
}

fn number(value: f64) -> String {
    let decimals = [100.0, 10.0, 0.1, 0.01].iter().position(|least| value >= *least).unwrap_or(4);
    format!("{value:.decimals$}")
}

pub fn figure(name: &str, value: f64, unit: &str) {
    println!("{name:<66} {:>10} {unit}", number(value));
}

#[derive(Clone, Copy)]
pub enum Target {
    AtLeast(f64),
    AtMost(f64),
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::AtLeast(least) => write!(f, "{least} or more"),
            Self::AtMost(most) => write!(f, "{most} or less"),
        }
    }
}

pub fn judge(name: &str, value: Option<f64>, target: Target) {
    let verdict = match (value, target) {
        (None, _) => "NOT MEASURED",
        (Some(value), Target::AtLeast(least)) if value >= least => "met",
        (Some(value), Target::AtMost(most)) if value <= most => "met",
        (Some(_), _) => "MISSED",
    };
    let line = format!("  => {name:<61} {:>10} ({target}: {verdict})", value.map_or(String::new(), number));
    println!("{line}");
    SHORTFALLS.lock().extend((verdict != "met").then_some(line));
}

pub fn ratio(name: &str, ours: Option<f64>, theirs: Option<f64>, target: Target) {
    judge(name, ours.zip(theirs).map(|(ours, theirs)| ours / theirs), target);
}

pub fn print_verdict() {
    match &SHORTFALLS.lock()[..] {
        [] => println!("\nEvery target of these parts was met."),
        lines => println!("\nNot met:\n{}", lines.join("\n")),
    }
}
