//! Texts, stored records and worker frames.

use std::{
    fmt::{Debug, Display},
    io::Write as _,
    os::unix::net::UnixStream,
    str::FromStr,
    time::Duration,
};

use bytes::Bytes;
use fastrand::Rng;
use redb::{ReadableDatabase, ReadableTable};

use super::{NUMBERS, for_each_seed, mutate};
use crate::{
    model::{Address, ClusterId, Parent, Resource, Resources, Selector},
    scheduler::{Config, Scheduler},
    store::{RECORDS, decode_all},
    wire::{
        api::{self, from_worker},
        worker_frames::{self, Reader},
    },
};

/// Whatever parses must print as something that parses to the same.
fn fuzz_text<T: FromStr<Err: Debug> + Display + PartialEq + Debug>(examples: &[&str], is_exact: impl Fn(&T) -> bool) {
    let pieces = "[ ] : :: / , = == != ( ) ! in notin - . e e99 e-9 0 9999999999 NaN inf Gi é \0 \u{feff} http://";
    let pieces: Vec<_> = pieces.split(' ').chain([" "]).map(str::as_bytes).collect();
    let mut parsed = 0;
    for_each_seed(20_000, |seed| {
        let mut random = Rng::with_seed(seed);
        let example = random.choice(examples).unwrap();
        let text = mutate(&mut random, example.as_bytes(), &pieces);
        if let Ok(value) = String::from_utf8_lossy(&text).parse::<T>() {
            let again = value.to_string().parse::<T>();
            assert!(!is_exact(&value) || again.as_ref().is_ok_and(|again| *again == value), "{value:?}: {again:?}");
            parsed += 1;
        }
    });
    assert!(parsed > 0, "nothing got past the parser's first checks");
}

#[test]
fn addresses() {
    fuzz_text::<Address>(&["127.0.0.1:7380", "https://[::1]:1/", "head.example.org:65535"], |_| true);
}

#[test]
fn amounts() {
    // Memory is printed rounded.
    let examples = ["CPU=2,GPU=0.5,memory=4Gi", "fpga=0.0001", "a=99999999999999, b=1e3"];
    fuzz_text::<Resources>(&examples, |resources| !resources.names(&Resource::Memory));
}

#[test]
fn selectors() {
    fuzz_text::<Selector>(&["zone in (a, b),tier!=spot,!busy", "a==b,c notin (d)", "ssd="], |_| true);
}

#[test]
fn the_names_of_parents() {
    let ids = ["cluster", "node", "lease", "job"].map(|kind| format!("{kind}-0123456789abcdef"));
    fuzz_text::<Parent>(&[&format!("{}/7", ids.join("/"))], |_| true);
}

fn sample_records() -> Vec<Bytes> {
    let copy = tempfile::NamedTempFile::new().unwrap();
    std::fs::copy(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/format-1.redb"), &copy).unwrap();
    let database = redb::Database::open(&copy).unwrap();
    let table = database.begin_read().unwrap().open_table(RECORDS).unwrap();
    table.iter().unwrap().map(|entry| Bytes::copy_from_slice(entry.unwrap().1.value())).collect()
}

#[test]
fn a_damaged_store_is_refused_or_else_runs() {
    let (sample, mut loaded) = (sample_records(), 0);
    for_each_seed(20_000, |seed| {
        let (mut random, mut values) = (Rng::with_seed(seed), sample.clone());
        let at = random.usize(..values.len());
        match random.u8(..10) {
            0 => drop(values.remove(at)),
            _ => values[at] = mutate(&mut random, &sample[at], &NUMBERS).into(),
        }
        let Ok(records) = decode_all(values) else { return };
        let (now, config) = (Duration::from_secs(1_800_000_000), Config::default());
        let mut scheduler =
            Scheduler::load(Config { node_timeout: config.node_timeout / 100, ..config }, records, ClusterId(1), now);
        for step in 0..20 {
            scheduler.advance(now + Duration::from_secs(step));
            scheduler.pass();
            for job in scheduler.jobs(0, 0, true).items {
                _ = scheduler.results(job.id, 0);
            }
        }
        scheduler.overview(crate::model::overview::Filter::Search("a".into()), 10);
        loaded += 1;
    });
    assert!(loaded > 0, "no damage got past the checks");
}

#[test]
fn worker_frames_are_the_same_however_they_are_cut_and_damaged_ones_are_refused() {
    let result =
        |size| from_worker::Result { value: vec![7; size].into(), error: Some("no".into()), ..Default::default() };
    let messages =
        [0, 300, 5].map(|size| api::FromWorker { message: Some(from_worker::Message::Result(result(size))) });
    let mut pieces = Default::default();
    messages.iter().for_each(|message| worker_frames::encode(message, &mut pieces));
    let whole = pieces.first().unwrap().to_vec();
    for_each_seed(2000, |seed| {
        let (mut random, (mut theirs, ours)) = (Rng::with_seed(seed), UnixStream::pair().unwrap());
        let bytes = if seed % 2 == 0 { whole.clone() } else { mutate(&mut random, &whole, &NUMBERS) };
        let (mut reader, mut heard) = (Reader::default(), Vec::<api::FromWorker>::new());
        let outcome = bytes.chunks(random.usize(1..100)).try_for_each(|piece| {
            theirs.write_all(piece)?;
            reader.receive(&ours)?;
            std::iter::from_fn(|| reader.next().transpose())
                .try_for_each(|message| message.map(|message| heard.push(message)))
        });
        assert!(bytes != whole || (outcome.is_ok() && heard == messages));
    });
}
