//! More bytes than anyone can take at once. `BILLET_FLOOD=10` makes each flood ten times as large.

use std::{
    fs,
    sync::{
        Arc, LazyLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use billet::JobSpec;
use bytes::Bytes;

use crate::{
    cluster::{Cluster, read},
    processes::until,
};

static SCALE: LazyLock<usize> = LazyLock::new(|| std::env::var("BILLET_FLOOD").map_or(1, |it| it.parse().unwrap()));

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn large_contexts_wait_in_the_client_and_hold_up_no_small_one() {
    let (cluster, allowed) = (Cluster::start("", &[]), Arc::new(AtomicUsize::new(0)));
    let _agent = cluster.embed_agent("a", "CPU=1", |agent| {
        let allowed = allowed.clone();
        agent.handle("wait", move |call| {
            until("the test lets it go on", || allowed.load(Relaxed) > 0 || call.context().is_empty());
            anyhow::Ok(call.context().len().to_string())
        });
    });
    let (owner, context) = (cluster.client().owner().await.unwrap(), Bytes::from(vec![7; 20 << 20]));
    let open = |spec| owner.open(spec).inspect(|job| _ = job.submit("").unwrap()).unwrap();
    let jobs: Vec<_> =
        (0..30 * *SCALE).map(|_| open(JobSpec { context: context.clone(), ..JobSpec::handler("wait") })).collect();
    let mut small = open(JobSpec { resources: "CPU=0".parse().unwrap(), ..JobSpec::handler("wait") });
    assert_eq!(small.result().await.unwrap().value, "0");
    until("the credit is spent", || cluster.json("status")["jobs"] == "14");
    assert!(owner.has_backlog_of(17 * context.len()));

    allowed.store(1, Relaxed);
    for mut job in jobs {
        assert_eq!(job.result().await.unwrap().value, context.len().to_string());
    }
    let peak = cluster.server().peak_mebibytes();
    println!("server: {peak} MiB");
    assert!(peak < 520, "{peak} MiB");
}

#[test]
fn large_values_from_many_nodes_reach_the_client_a_few_at_a_time() {
    let (cluster, value) = (Cluster::start("", &[]), Bytes::from(vec![7; 40 << 20]));
    let _agents = ["a", "b", "c", "d"].map(|name| {
        let value = value.clone();
        cluster.embed_agent(name, "CPU=4", |agent| _ = agent.handle("large", move |_| anyhow::Ok(value.clone())))
    });
    let script = format!("billet run --handler large --array 1-{} | wc -c", 16 * *SCALE);
    let (bytes, peak) = run_measured(&cluster, &script);
    println!("client: {peak} MiB, server: {} MiB", cluster.server().peak_mebibytes());
    assert!(bytes == 16 * *SCALE * value.len() && peak < 300, "{bytes} bytes, {peak} MiB");
}

#[test]
fn output_and_values_behind_a_slow_first_item_go_to_a_file() {
    let (cluster, finished, count) = (Cluster::start("", &[]), Arc::new(AtomicUsize::new(0)), 4000 * *SCALE);
    let _agent = cluster.embed_agent("a", "CPU=2", |agent| {
        let value = Bytes::from(vec![7; 50_000]);
        agent.handle("value", move |call| {
            until("the others have finished", || call.index() > 0 || finished.load(Relaxed) == count - 1);
            finished.fetch_add(1, Relaxed);
            anyhow::Ok(value.clone())
        });
    });
    let (bytes, peak) =
        run_measured(&cluster, &format!("billet run --handler value --keep-order --array 1-{count} | wc -c"));
    println!("client: {peak} MiB, server: {} MiB", cluster.server().peak_mebibytes());
    // The client's buffers are all full if the disk is slower than the tasks. That is still less than all of the output.
    assert!(bytes == count * 50_000 && peak < 180, "{bytes} bytes, {peak} MiB");
}

/// Runs a pipeline that begins with `billet` and prints a number. Returns that, and the peak memory of `billet` in MiB.
fn run_measured(cluster: &Cluster, pipeline: &str) -> (usize, u64) {
    fs::write(cluster.path("measured"), "echo $$ > pid; exec \"$@\"").unwrap();
    let run = cluster.spawn(cluster.program("sh").args(["-c", &format!("sh measured {pipeline}")]));
    cluster.until_exists("pid");
    let process = procfs::process::Process::new(read(cluster.path("pid")).trim().parse().unwrap()).unwrap();
    let mut peak = 0;
    until("it has ended", || {
        process.status().ok().and_then(|status| status.vmhwm).map(|now| peak = now / 1024).is_none()
    });
    (run.finish().ok().trim().parse().unwrap(), peak)
}
