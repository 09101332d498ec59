//! Seeded fuzzing of everything that Billet parses. Whatever comes in, nothing may panic.

mod parsers;
mod peers;

use std::panic::{AssertUnwindSafe, catch_unwind};

use fastrand::Rng;
use itertools::Itertools;

/// Runs a trial for each seed below `usual`, or for those of `BILLET_SEEDS=FIRST..END`.
pub fn for_each_seed(usual: u64, mut trial: impl FnMut(u64)) {
    let seeds = std::env::var("BILLET_SEEDS").unwrap_or(format!("0..{usual}"));
    let (first, end) = seeds.split("..").map(|seed| seed.parse::<u64>().unwrap()).collect_tuple().expect("FIRST..END");
    for seed in first..end {
        let outcome = catch_unwind(AssertUnwindSafe(|| trial(seed)));
        assert!(outcome.is_ok(), "seed {seed} failed; repeat it with BILLET_SEEDS={seed}..{}", seed + 1);
    }
}

/// A few small changes, so that much of what comes out still gets past the first check.
pub fn mutate(random: &mut Rng, original: &[u8], pieces: &[&[u8]]) -> Vec<u8> {
    let mut bytes = original.to_vec();
    for _ in 0..random.usize(1..4) {
        let at = random.usize(..=bytes.len());
        let end = (at + random.usize(..4)).min(bytes.len());
        match random.u8(..5) {
            0 if at < bytes.len() => bytes[at] ^= 1 << random.u8(..8),
            1 if at < bytes.len() => bytes[at] = random.u8(..),
            2 => drop(bytes.drain(at..end)),
            3 => drop(bytes.splice(at..at, original[random.usize(..=original.len())..].to_vec())),
            _ => drop(bytes.splice(at..end, random.choice(pieces).unwrap().to_vec())),
        }
    }
    bytes
}

/// For protobuf: the least and the largest numbers.
const NUMBERS: [&[u8]; 5] =
    [&[0], &[1], &[0x7f], &[0xff, 0xff, 0xff, 0xff, 0x0f], b"\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01"];
