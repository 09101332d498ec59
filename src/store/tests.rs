//! One suite for both stores, and what only etcd has to get right.

#[path = "../../tests/common/processes.rs"]
mod processes;

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use prost::Message;
use redb::{ReadableDatabase, ReadableTable};
use tempfile::TempDir;
use tokio_util::sync::CancellationToken;

use super::{Campaign, Embedded, Etcd, EtcdOptions, Store, format};
use crate::{
    model::{
        ActorId, ActorSpec, Bundle, ClusterId, Detail, DirectoryId, Failure, FailureKind, Grace, GroupId, GroupSpec,
        JobId, JobSpec, LeaseId, NodeId, NodeSpec, OwnerId, Quota, Recipient, Reservation, Strategy, TaskResult,
        UploadId, limits,
        messages::Grant,
        records::{
            ActorPhase, ActorRecord, GroupRecord, IncarnationEnd, JobRecord, Key, MemberPlace, Record, StopMode,
            UploadRecord, Write,
        },
    },
    wire::{
        etcd::{PutRequest, RequestOp, TxnRequest, request_op::Request},
        stored,
    },
};

struct Place {
    etcd: Option<processes::Etcd>,
    directory: TempDir,
}

impl Place {
    fn new(members: usize) -> Self {
        let directory = tempfile::tempdir().unwrap();
        Self { etcd: (members > 0).then(|| processes::Etcd::start(members, directory.path(), &[])), directory }
    }

    fn etcd_at(&self, prefix: &str) -> Option<Etcd> {
        let members = self.etcd.as_ref()?.addresses.iter().map(|address| address.parse().unwrap()).collect();
        Some(
            Etcd::new(&EtcdOptions { members, prefix: prefix.into(), security: Default::default(), identity: None })
                .unwrap(),
        )
    }

    async fn open_at(&self, prefix: &str) -> Store {
        self.open_until(prefix, CancellationToken::new()).await
    }

    /// Opens the store as a server whose loop counts as stuck once `stuck` is cancelled.
    async fn open_until(&self, prefix: &str, stuck: CancellationToken) -> Store {
        let Some(etcd) = self.etcd_at(prefix) else {
            return Store::Embedded(Embedded::open(self.directory.path().join(prefix)).await.unwrap());
        };
        for _ in 0..600 {
            let stuck = stuck.clone();
            if let Ok(Campaign::Won(leadership)) = etcd.campaign("127.0.0.1:1", move || !stuck.is_cancelled()).await {
                return Store::Etcd(leadership);
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        panic!("the election was never won");
    }

    async fn open(&self) -> Store {
        self.open_at("a").await
    }

    async fn after(&self, writes: impl IntoIterator<Item = Write>) -> anyhow::Result<Vec<Record>> {
        let mut store = self.open().await;
        store.commit(writes.into_iter().collect()).await?;
        store.close().await?;
        let mut store = self.open().await;
        let records = store.load().await;
        store.close().await.and(records)
    }
}

const CLUSTER: Record = Record::Cluster { id: ClusterId(1), epoch: 2 };

fn owners(ids: std::ops::Range<u64>) -> impl Iterator<Item = Record> + Clone {
    ids.map(|id| Record::Owner(OwnerId(id), None))
}

fn job(tasks: u64) -> Record {
    let (spec, time) = (Arc::new(JobSpec { retries: 0, ..JobSpec::command(["echo", "{}"]) }), Duration::from_secs(9));
    let (request_id, stopped) = (Some("r".into()), Some(Failure::cancelled()));
    Record::Job(JobRecord {
        id: JobId(6),
        spec,
        tasks,
        request_id,
        submitted: time,
        stopped,
        finished: Some(time),
        read: None,
    })
}

fn one_of_each() -> Vec<Record> {
    let node = NodeSpec {
        name: "a".into(),
        resources: "CPU=2,GPU=1".parse().unwrap(),
        labels: [("zone".into(), "a".into())].into(),
        gpus: vec!["GPU-1".into()],
        handlers: ["h".into()].into(),
        advertise: "a.example".into(),
        directory: DirectoryId(8),
    };
    let bundle =
        Bundle { resources: "CPU=0.0001,GPU=0.5".parse().unwrap(), selector: "zone in (a,b)".parse().unwrap() };
    let (name, namespace, same_label) = ("g".into(), "n".into(), Some("zone".into()));
    let spec = GroupSpec {
        name,
        namespace,
        strategy: Strategy::Spread,
        bundles: vec![bundle; 3],
        same_label,
        priority: -1,
        idle_timeout: Some(Duration::from_secs(1)),
        preemptible: Some(Grace(Duration::ZERO)),
    };
    let reservations = vec![None, Some(Reservation { node: NodeId(3), devices: [0].into_iter().collect() })];
    let (owner, gang, request_id, additions) = (Some(OwnerId(4)), Some(JobId(6)), Some("q".into()), vec!["x".into()]);
    let group = GroupRecord {
        id: GroupId(5),
        spec,
        original_bundles: 2,
        reservations,
        removed_bundles: [2].into(),
        owner,
        gang,
        request_id,
        additions,
        removed: false,
    };
    let detail = Detail {
        failure: Some(Failure::cancelled()),
        stdout: "out".into(),
        run: 7,
        attempt: 2,
        kept_in: Some(DirectoryId(8)),
        ..Detail::default()
    };
    let results = vec![
        TaskResult { index: 1, value: "v".into(), detail: None },
        TaskResult { index: 0, value: Bytes::new(), detail: Some(detail.into()) },
    ];
    vec![
        CLUSTER,
        Record::Node(NodeId(3), node.into()),
        Record::Owner(OwnerId(4), None),
        Record::Group(group.into()),
        job(2),
        Record::Payloads { job: JobId(6), first_index: 0, payloads: vec![Bytes::new(), b"\0\xff"[..].into()].into() },
        Record::Results { job: JobId(6), cursor: 0, results: results.into() },
        Record::Dispatch { job: JobId(6), index: 1, node: NodeId(3), recipient: Recipient::Owner(OwnerId(4)) },
        Record::ActorContext { actor: ActorId(9), offset: 0, data: "abc".into() },
        Record::Actor(actor(1, 1).into()),
        Record::Quota(
            "n".into(),
            Quota { guarantee: "GPU=1".parse().unwrap(), limit: "CPU=0,GPU=2".parse().unwrap() }.into(),
        ),
        Record::Evicting,
        Record::UploadPiece { upload: UploadId::of(b"abc"), position: 0, data: "abc".into() },
        Record::Upload(UploadRecord {
            id: UploadId::of(b"abc"),
            bytes: 3,
            owners: vec![OwnerId(4)],
            used: Duration::from_secs(5),
        }),
    ]
}

/// It has this many members and handles, and its methods and its constructor's value each have this many bytes.
fn actor(count: u32, bytes: usize) -> ActorRecord {
    let grant = Grant {
        lease: LeaseId(u64::MAX),
        bundle_index: Some(count),
        devices: (0..1).collect(),
        lender: None,
        memory_bytes: 7,
    };
    let cause = FailureKind::Crashed.because("x".repeat(bytes.min(limits::MESSAGE_BYTES)));
    let first_unstarted = Some((0..count.into()).map(|handle| (JobId(handle), 1 << 40)).collect());
    ActorRecord {
        id: ActorId(9),
        spec: ActorSpec { pool_size: Some(count), methods: vec!["m".repeat(bytes)], ..ActorSpec::new("h", "") }.into(),
        context_bytes: 3,
        owner: Some(OwnerId(4)),
        request_id: Some("a".into()),
        restarts: 2,
        incarnation: 3,
        master_port: Some(1),
        members: (0..count).map(|index| MemberPlace { index, node: NodeId(3), grant: grant.clone() }).collect(),
        phase: ActorPhase::Restarting(cause.clone(), StopMode::Kill),
        last_end: Some(IncarnationEnd { incarnation: 2, cause, first_unstarted }),
        constructor_value: vec![7; bytes].into(),
    }
}

async fn every_kind_of_record_comes_back_as_it_was(place: Place) {
    assert_eq!(place.after(one_of_each().into_iter().rev().map(Write::Put)).await.unwrap(), one_of_each());
}

async fn the_last_write_to_a_key_wins_in_a_commit_of_any_size(place: Place) {
    let deletes = (1..22_000).step_by(1000).map(|id| Write::Delete(Key::Owner(OwnerId(id))));
    let puts = [CLUSTER].into_iter().chain(owners(1..22_000)).map(Write::Put);
    let records = place.after(puts.chain(deletes).chain(owners(1..2).map(Write::Put))).await.unwrap();
    let kept = (1..22_000).filter(|id| *id == 1 || id % 1000 != 1).flat_map(|id| owners(id..id + 1));
    assert!(records.into_iter().eq([CLUSTER].into_iter().chain(kept)));
}

async fn the_largest_records_fit(place: Place) {
    let payloads = Arc::new(vec![Bytes::from(vec![1; limits::STORED_SPEC_BYTES + (200 << 10)])]);
    let chunks = (0..4).map(|first_index| Record::Payloads { job: JobId(6), first_index, payloads: payloads.clone() });
    let actor = actor(limits::MEMBERS_PER_ACTOR as u32, limits::ACTOR_FIELD_BYTES - 100);
    let of_actor =
        [Record::ActorContext { actor: actor.id, offset: 0, data: "abc".into() }, Record::Actor(actor.into())];
    let records: Vec<_> = [CLUSTER, job(4)].into_iter().chain(chunks).chain(of_actor).collect();
    assert!(place.after(records.iter().cloned().map(Write::Put)).await.unwrap() == records);
}

async fn a_store_with_records_missing_is_refused(place: Place) {
    let error = place.after([CLUSTER, job(1)].map(Write::Put)).await.unwrap_err();
    assert!(format!("{error:#}").contains("damaged"), "{error:#}");
}

async fn clusters_side_by_side_do_not_see_each_other(place: Place) {
    place.after([Write::Put(CLUSTER)]).await.unwrap();
    for other in ["ab", "a/records"] {
        assert_eq!(place.open_at(other).await.load().await.unwrap(), []);
    }
}

/// The first release wrote the same keys and values to both stores, in etcd below this folder.
#[tokio::test]
#[ignore = "needs etcd"]
async fn a_store_of_format_1_opens_whole_on_etcd() {
    let place = Place::new(1);
    let sample = place.directory.path().join("sample.redb");
    std::fs::write(&sample, include_bytes!("../../tests/data/format-1.redb")).unwrap();
    let database = redb::Database::open(sample).unwrap();
    let (mut success, mut values) = (Vec::new(), Vec::new());
    for entry in database.begin_read().unwrap().open_table(super::RECORDS).unwrap().iter().unwrap() {
        let (key, value) = entry.unwrap();
        let (key, value) = ([b"a/\0records/", key.value()].concat(), value.value().to_vec());
        values.push(value.clone().into());
        success.push(RequestOp { request: Some(Request::RequestPut(PutRequest { key, value, lease: 0 })) });
    }
    let request = TxnRequest { compare: Vec::new(), success };
    place.etcd_at("a").unwrap().transact(request, Duration::from_secs(60)).await.unwrap();
    let records = place.after([]).await.unwrap();
    assert!(records.iter().any(|record| matches!(record, Record::Results { .. })));
    assert_eq!(records, format::decode_all(values).unwrap());

    // Deleting by today's keys leaves nothing, so they are the same keys.
    assert_eq!(place.after(records.iter().map(|record| Write::Delete(record.key()))).await.unwrap(), []);
}

macro_rules! for_both_stores {
    ($($name:ident),*) => {
        mod embedded {
            $(#[tokio::test] async fn $name() { super::$name(super::Place::new(0)).await })*
        }
        mod etcd {
            $(#[tokio::test] #[ignore = "needs etcd"] async fn $name() { super::$name(super::Place::new(1)).await })*
        }
    };
}

for_both_stores!(
    every_kind_of_record_comes_back_as_it_was,
    the_last_write_to_a_key_wins_in_a_commit_of_any_size,
    the_largest_records_fit,
    a_store_with_records_missing_is_refused,
    clusters_side_by_side_do_not_see_each_other
);

#[test]
fn a_newer_format_is_refused() {
    let error =
        format::decode_all(vec![stored::Record { format: format::FORMAT + 1, kind: None }.encode_to_vec().into()])
            .unwrap_err();
    assert!(error.to_string().contains("use a newer release"), "{error}");
}

#[tokio::test]
#[ignore = "needs etcd"]
async fn a_stuck_leader_is_succeeded_and_stores_nothing_more() {
    let place = Place::new(1);
    let stuck = CancellationToken::new();
    let mut deposed = place.open_until("p", stuck.clone()).await;
    deposed.commit(vec![Write::Put(CLUSTER)]).await.unwrap();
    stuck.cancel();
    let mut successor = place.open_at("p").await;
    assert!(deposed.commit(owners(1..2).map(Write::Put).collect()).await.is_err());
    assert_eq!(successor.load().await.unwrap(), [CLUSTER]);
}

#[tokio::test]
#[ignore = "needs etcd"]
async fn large_records_behind_many_small_ones_are_read_in_pages_of_bounded_size() {
    let (small, large) = (Arc::new(vec![Bytes::new()]), Arc::new(vec![Bytes::from(vec![1; 1 << 20])]));
    let payloads = |first_index| if first_index < 460 { small.clone() } else { large.clone() };
    let chunks =
        (0..600).map(|first_index| Record::Payloads { job: JobId(6), first_index, payloads: payloads(first_index) });
    let records: Vec<_> = [CLUSTER, job(600)].into_iter().chain(chunks).collect();
    assert!(Place::new(1).after(records.iter().cloned().map(Write::Put)).await.unwrap() == records);
}
