//! Actors: Python's beside Ray's, Rust's, unary calls, and 100,000 of them through a restart of the server.

use std::{
    process::Stdio,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use billet::{
    ActorHandle, ActorSpec, CallEvent, MethodCall, Owner,
    api::{self, actor::State},
    model::ActorId,
};
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};

use crate::{
    cluster::{Cluster, MIB, Process, role, until},
    peers::Peer,
    report::{ROUNDS, Samples, Target::*, figure, judge, ratio},
    simulated::SHORT,
    tasks::payloads,
};

const WAIT: Duration = Duration::from_secs(120);

pub async fn python() -> Result<()> {
    // Each system gets as many calls as it runs in a second or two.
    let measure = |system, env: &[_], [single, many, asynchronous, ranks, stream]: [usize; 5]| {
        let counts = [
            ("single", single),
            ("many", many),
            ("async", asynchronous),
            ("ranks", ranks),
            ("stream", stream),
            ("create", 1),
            ("create-many", 20),
        ];
        Peer::measure(
            system,
            env,
            counts.map(|(name, count)| format!("actor-{name} {count}")).each_ref().map(String::as_str),
        )
    };
    let cluster = Cluster::with_python().await?;
    let ours = measure("billet", &cluster.env, [5000, 100_000, 50_000, 2000, 300_000])?;
    let [mut pool, mut plain]: [Samples; 2] = Default::default();
    if let Some(mut peer) = Peer::start("billet", &cluster.env)? {
        for _ in 0..ROUNDS {
            pool.add(peer.ask("actor-pool 300000")?);
            plain.add(peer.ask("map 300000")?);
        }
    }
    drop(cluster);
    let theirs = measure("ray", &[], [1000, 5000, 3000, 200, 5000])?;
    let rows = [
        ("One call at a time", "µs", 6.0),
        ("Many calls to one actor", "/s", 20.0),
        ("Many calls to an async actor", "/s", 20.0),
        ("One call to each of 8 ranks", "µs", 10.0),
        ("Items from a generator", "/s", 30.0),
        ("From creation to the first reply", "ms", 10.0),
        ("The same, 20 at once", "/s", 10.0),
    ];
    for (((name, unit, target), ours), theirs) in rows.into_iter().zip(ours).zip(theirs) {
        let ours = ours.print(&format!("{name}: Billet"), unit);
        let theirs = theirs.print(&format!("{name}: Ray"), unit);
        let (larger, smaller) = if unit == "/s" { (ours, theirs) } else { (theirs, ours) };
        ratio(&format!("{name}: times Ray's speed"), larger, smaller, AtLeast(target));
    }
    ratio(
        "A pool's map / the plain map",
        pool.print("A pool's map", "/s"),
        plain.print("The plain map", "/s"),
        AtLeast(0.8),
    );
    Ok(())
}

/// Makes a call for each payload with at most `ahead` unfinished, checks every reply, and returns the seconds.
async fn echo(handle: &mut ActorHandle, payloads: &[Bytes], ahead: usize) -> Result<f64> {
    let started = Instant::now();
    for batch in payloads.chunks(ahead) {
        for payload in batch {
            handle.submit(MethodCall::new("echo", payload.clone()))?;
        }
        for payload in batch {
            let reply = loop {
                if let CallEvent::Finished(reply) = handle.next().await? {
                    break reply;
                }
            };
            ensure!(reply.into_result()? == [payload.clone()], "a wrong reply");
        }
    }
    Ok(started.elapsed().as_secs_f64())
}

async fn create(cluster: &Cluster, handler: &str) -> Result<ActorId> {
    let reply = cluster.client.create_or_get_actor(ActorSpec::new(handler, ""), Duration::ZERO).await?;
    Ok(reply.actor.unwrap_or_default().actor_id()?)
}

/// Returns the seconds.
async fn unary_calls(cluster: &Cluster, actor: ActorId, payloads: &[Bytes], at_once: usize) -> Result<f64> {
    let call = async |payload: &Bytes| {
        let request =
            api::ActorServiceCallRequest { id: actor.to_string(), payload: payload.clone(), ..Default::default() };
        ensure!(cluster.client.call_actor(request).await?.values == [payload.clone()], "a wrong reply");
        Ok(())
    };
    let started = Instant::now();
    stream::iter(payloads).map(call).buffer_unordered(at_once).try_collect::<()>().await?;
    Ok(started.elapsed().as_secs_f64())
}

pub async fn rust() -> Result<()> {
    let cluster = Cluster::with_agent(&[], 2).await?;
    let actor = create(&cluster, "echo-actor").await?;
    let mut handle = cluster.client.owner().await?.handle(actor);
    let (payloads, large) = (payloads(200_000), vec![Bytes::from(vec![7; 10_000_000]); 20]);
    let [mut single, mut many, mut bytes, mut unary, mut unary_many]: [Samples; 5] = Default::default();
    for _ in 0..ROUNDS {
        single.add(echo(&mut handle, &payloads[..5000], 1).await? * 1e6 / 5000.0);
        many.add(payloads.len() as f64 / echo(&mut handle, &payloads, usize::MAX).await?);
        bytes.add(200.0 / echo(&mut handle, &large, usize::MAX).await?);
        unary.add(unary_calls(&cluster, actor, &payloads[..2000], 1).await? * 1e6 / 2000.0);
        unary_many.add(20_000.0 / unary_calls(&cluster, actor, &payloads[..20_000], 64).await?);
    }
    single.print("Rust client to a Rust actor, one call at a time", "µs");
    many.print("The same, many calls", "/s");
    bytes.print("The same, echoes of 10 MB", "MB/s");
    unary.print("Unary calls, one at a time", "µs");
    unary_many.print("Unary calls, 64 at a time", "/s");
    Ok(())
}

/// Calls each actor once, and returns the seconds.
async fn call_each(owner: &Owner, actors: &[ActorId]) -> Result<f64> {
    let call = async |actor: &ActorId| echo(&mut owner.handle(*actor), &[actor.to_string().into()], 1).await.map(drop);
    let started = Instant::now();
    stream::iter(actors).map(call).buffer_unordered(1000).try_collect::<()>().await?;
    Ok(started.elapsed().as_secs_f64())
}

pub async fn scale() -> Result<()> {
    for (nodes, count) in [(1000, 10_000), (10_000, 100_000)] {
        println!("{count} actors on {nodes} simulated nodes");
        let mut cluster = Cluster::start(&[]).await?;
        let _agents =
            Process(role(&["simulated", &cluster.address, &nodes.to_string()])?.stdin(Stdio::piped()).spawn()?);
        cluster.until_nodes(nodes).await?;
        let started = Instant::now();
        let actors: Vec<_> =
            stream::iter(0..count).map(|_| create(&cluster, SHORT)).buffer_unordered(200).try_collect().await?;
        figure("  Creating them", count as f64 / started.elapsed().as_secs_f64(), "/s");
        let owner = cluster.client.owner().await?;
        figure("  A first call to each", count as f64 / call_each(&owner, &actors).await?, "/s");
        figure("  The server's memory", cluster.server.resident_bytes()? / MIB, "MiB");
        let started = Instant::now();
        figure("  A restart of the server, until it is ready", cluster.crash_and_restart().await?.as_secs_f64(), "s");
        until(async || cluster.client.status().await.is_ok_and(|status| status.away_nodes == 0)).await?;
        figure("  The same, until every node is back", started.elapsed().as_secs_f64(), "s");
        tokio::time::timeout(WAIT, call_each(&owner, &actors)).await??;
        let listed = cluster.client.actors(None).await?;
        let whole = listed.iter().filter(|actor| actor.state() == State::Ready && actor.restarts == 0).count();
        judge("Actors that are ready and answer after the restart", Some(whole as f64), AtLeast(count as f64));
    }
    Ok(())
}
