//! Reaches whichever server answers first, so that a silent one costs only a moment.

use std::time::Duration;

use futures_util::{StreamExt, stream::FuturesUnordered};
use itertools::Itertools;
use tokio::time::{Instant, sleep, sleep_until};

use crate::model::{Address, Error, ErrorKind, Result};

/// How long an attempt runs alone before the next one starts too.
const HEAD_START: Duration = Duration::from_millis(250);
/// The head start doubles with each round up to this, so that a server which is merely busy gets few extra connections.
const LONGEST_HEAD_START: Duration = Duration::from_secs(1);

/// Tries the addresses in turn, without ending the earlier attempts, until one succeeds or every address has failed.
///
/// A silent address is tried again, since a balancer or a name may lead to another server next time. `attempt` is also
/// given the number of the round. The final error lists each address's, and is `Unavailable` if any of them is.
pub async fn first_to_answer<'a, T, F>(
    addresses: &'a [Address],
    timeout: Duration,
    attempt: impl Fn(&'a Address, usize) -> F,
) -> Result<T>
where
    F: Future<Output = Result<T>>,
{
    let deadline = Instant::now() + timeout;
    let mut errors: Vec<Option<Error>> = vec![None; addresses.len()];
    let mut under_way = FuturesUnordered::new();
    'attempts: for (number, (position, address)) in addresses.iter().enumerate().cycle().enumerate() {
        let round = number / addresses.len();
        let outcome = attempt(address, round);
        under_way.push(async move { (position, outcome.await) });
        let mut head_start = std::pin::pin!(sleep(LONGEST_HEAD_START.min(HEAD_START * (1 << round.min(8)))));
        loop {
            tokio::select! {
                biased;
                Some((failed, outcome)) = under_way.next() => {
                    match outcome {
                        Ok(value) => return Ok(value),
                        Err(error) => errors[failed] = Some(error),
                    }
                    if errors.iter().all(Option::is_some) {
                        break 'attempts;
                    }
                    if failed == position {
                        break;
                    }
                }
                () = sleep_until(deadline) => break 'attempts,
                () = &mut head_start => break,
            }
        }
    }
    let silent = |address| ErrorKind::Unavailable.because(format!("no answer from {address} within {timeout:.1?}"));
    let errors = errors.into_iter().zip(addresses).map(|(error, address)| error.unwrap_or_else(|| silent(address)));
    let errors = errors.collect_vec();
    let kind = errors.iter().map(|error| error.kind).find_or_first(|kind| *kind == ErrorKind::Unavailable);
    Err(kind.map_or(Error::invalid("no address is given"), |kind| kind.because(errors.iter().join("; "))))
}
