//! Samples, and how they are printed.

pub const ROUNDS: usize = 5;

#[derive(Default)]
pub struct Samples(Vec<f64>);

impl Samples {
    pub fn add(&mut self, sample: f64) {
        self.0.push(sample);
        self.0.sort_by(f64::total_cmp);
    }

    pub fn median(&self) -> f64 {
        self.0[self.0.len() / 2]
    }

    /// Prints a line and returns the median. A peer that is not there has no samples, and says so.
    pub fn print(&self, name: &str, unit: &str) -> Option<f64> {
        let (Some(least), Some(most)) = (self.0.first(), self.0.last()) else {
            println!("{name:<62} not measured; use benches/run");
            return None;
        };
        println!("{name:<62} {:>10} {unit} [{}, {}]", number(self.median()), number(*least), number(*most));
        Some(self.median())
    }
}

fn number(value: f64) -> String {
    let decimals = if value >= 100.0 {
        0
    } else if value >= 10.0 {
        1
    } else {
        2
    };
    format!("{value:.decimals$}")
}

pub fn figure(name: &str, value: f64, unit: &str) {
    println!("{name:<62} {:>10} {unit}", number(value));
}

pub fn ratio(name: &str, ours: Option<f64>, theirs: Option<f64>, target: &str) {
    if let (Some(ours), Some(theirs)) = (ours, theirs) {
        figure(&format!("  => {name}"), ours / theirs, &format!("(target: {target})"));
    }
}
