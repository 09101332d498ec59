//! Leadership through an etcd lease, and writes that are fenced by it.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use anyhow::{Context, bail, ensure};
use bytes::Bytes;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;
use tonic::{Code, Response, Status};

use super::{
    Etcd,
    etcd::{SHORT_TIMEOUT, described},
    format,
};
use crate::{
    model::records::Write,
    wire::etcd::{
        Compare, DeleteRangeRequest, LeaseGrantRequest, LeaseKeepAliveRequest, LeaseRevokeRequest, PutRequest,
        RequestOp, TxnRequest,
        compare::{CompareTarget, TargetUnion},
        lease_client::LeaseClient,
        request_op::Request,
    },
};

/// How long a dead leader blocks its successor.
const LEASE_SECONDS: i64 = 3;
const RENEWAL_INTERVAL: Duration = Duration::from_millis(300);
/// etcd's defaults are 128 operations and 1.5 MiB. One record can be a little over 1 MiB.
const TRANSACTION_OPERATIONS: usize = 120;
const TRANSACTION_BYTES: usize = 1 << 20;
const TRANSACTION_TIMEOUT: Duration = Duration::from_secs(2);
/// Failed writes are retried for this long. While the lease can be renewed, etcd is up and another leader would rarely
/// do better.
const RETRY_TIME: Duration = Duration::from_mins(2);

const LEADER: &str = "leader";
const SEQUENCE: &str = "sequence";
const RECORDS: &str = "records";

pub enum Campaign {
    Won(Leadership),
    /// Another server leads, at this address. `revision` is the etcd revision that created the leader key, so it
    /// changes with each election.
    Led {
        address: String,
        revision: i64,
    },
    /// Another server has just won.
    Lost,
}

/// One server's time as the leader.
pub struct Leadership {
    etcd: Etcd,
    lease: i64,
    /// The revision that created the leader's key. Every write checks that the key still has it.
    revision: i64,
    /// Counts this leader's transactions, so that a repeated or late one changes nothing.
    sequence: u64,
    lease_deadline: watch::Receiver<Instant>,
    _renewal: AbortOnDropHandle<()>,
}

fn put(key: Vec<u8>, value: Vec<u8>, lease: i64) -> RequestOp {
    RequestOp { request: Some(Request::RequestPut(PutRequest { key, value, lease })) }
}

fn created_at(key: Vec<u8>, revision: i64) -> Compare {
    Compare { target: CompareTarget::Create.into(), key, target_union: Some(TargetUnion::CreateRevision(revision)) }
}

impl Etcd {
    /// Becomes the leader if there is none. Its lease is renewed only while it `is_working`.
    pub async fn campaign(
        &self,
        address: &str,
        is_working: impl Fn() -> bool + Send + 'static,
    ) -> anyhow::Result<Campaign> {
        if let Some(leader) = self.get(LEADER).await.map_err(described)? {
            return Ok(Campaign::Led { address: String::from_utf8(leader.value)?, revision: leader.create_revision });
        }
        let asked_at = Instant::now();
        let grant = self.call(SHORT_TIMEOUT, async |channel| {
            LeaseClient::new(channel).lease_grant(LeaseGrantRequest { ttl: LEASE_SECONDS }).await
        });
        let lease = grant.await.map_err(described)?.id;
        let success =
            vec![put(self.key(LEADER), address.into(), lease), put(self.key(SEQUENCE), format!("{lease}/0").into(), 0)];
        let claim = TxnRequest { compare: vec![created_at(self.key(LEADER), 0)], success };
        let answer = self.transact(claim, TRANSACTION_TIMEOUT).await.map_err(described)?;
        let Some(header) = answer.header.filter(|_| answer.succeeded) else { return Ok(Campaign::Lost) };
        let (extend, lease_deadline) = watch::channel(asked_at + Duration::from_secs(LEASE_SECONDS as u64));
        let renewal = AbortOnDropHandle::new(tokio::spawn(self.clone().keep_renewing(lease, extend, is_working)));
        Ok(Campaign::Won(Leadership {
            etcd: self.clone(),
            lease,
            revision: header.revision,
            sequence: 0,
            lease_deadline,
            _renewal: renewal,
        }))
    }

    /// The deadline counts from when a renewal was sent, so the lease ends here before it can end in etcd.
    async fn keep_renewing(self, lease: i64, lease_deadline: watch::Sender<Instant>, is_working: impl Fn() -> bool) {
        loop {
            while !is_working() {
                tokio::time::sleep(RENEWAL_INTERVAL).await;
            }
            let sent_at = Instant::now();
            let renewal = self.call(SHORT_TIMEOUT, async |channel| {
                let request = futures_util::stream::iter([LeaseKeepAliveRequest { id: lease }]);
                let answer = LeaseClient::new(channel).lease_keep_alive(request).await?.into_inner().message().await?;
                answer.map(Response::new).ok_or_else(|| Status::unavailable("no answer"))
            });
            match renewal.await {
                // A lease that is gone is renewed for 0 s, with no error.
                Ok(answer) => _ = lease_deadline.send(sent_at + Duration::from_secs(answer.ttl.max(0) as u64)),
                Err(status) => tracing::debug!(error = status.message(), "cannot renew the leader's lease"),
            }
            tokio::time::sleep_until((sent_at + RENEWAL_INTERVAL).into()).await;
        }
    }
}

impl Leadership {
    pub(super) fn lease_deadline(&self) -> watch::Receiver<Instant> {
        self.lease_deadline.clone()
    }

    pub(super) async fn values(&self) -> anyhow::Result<Vec<Bytes>> {
        self.etcd.values_in(RECORDS).await
    }

    /// Commits the writes in order, in as many transactions as etcd's limits make necessary.
    pub(super) async fn commit(&mut self, writes: Vec<Write>) -> anyhow::Result<()> {
        let mut changes = BTreeMap::new();
        let mut bytes = 0;
        for (key, value) in writes.into_iter().map(format::encode) {
            let size = value.as_ref().map_or(0, Vec::len);
            if changes.len() == TRANSACTION_OPERATIONS || (bytes > 0 && bytes + size > TRANSACTION_BYTES) {
                self.apply(std::mem::take(&mut changes)).await?;
                bytes = 0;
            }
            bytes += size;
            changes.insert(key, value);
        }
        self.apply(changes).await
    }

    async fn apply(&mut self, changes: BTreeMap<String, Option<Vec<u8>>>) -> anyhow::Result<()> {
        let [before, after] =
            [self.sequence, self.sequence + 1].map(|number| format!("{}/{number}", self.lease).into_bytes());
        self.sequence += 1;
        let etcd = &self.etcd;
        let in_turn = Compare {
            target: CompareTarget::Value.into(),
            key: etcd.key(SEQUENCE),
            target_union: Some(TargetUnion::Value(before)),
        };
        let operations = changes.into_iter().map(|(key, value)| match (etcd.key(&format!("{RECORDS}/{key}")), value) {
            (key, Some(value)) => put(key, value, 0),
            (key, None) => RequestOp { request: Some(Request::RequestDeleteRange(DeleteRangeRequest { key })) },
        });
        let success = operations.chain([put(etcd.key(SEQUENCE), after.clone(), 0)]).collect();
        let request = TxnRequest { compare: vec![created_at(etcd.key(LEADER), self.revision), in_turn], success };

        let started = Instant::now();
        loop {
            match self.try_to_apply(request.clone(), &after).await {
                Ok(true) => return Ok(()),
                Ok(false) => bail!("another server has become the leader"),
                Err(status) if status.code() == Code::Unavailable && started.elapsed() < RETRY_TIME => {
                    ensure!(
                        Instant::now() < *self.lease_deadline.borrow(),
                        "the leader's lease ran out: {}",
                        status.message()
                    );
                    tokio::time::sleep(Duration::from_millis(50)).await;
                }
                Err(status) => return Err(described(status)).context("cannot write to the store"),
            }
        }
    }

    /// Returns whether the transaction has been applied, by this try or by an earlier one whose answer was lost.
    async fn try_to_apply(&self, request: TxnRequest, sequence: &[u8]) -> Result<bool, Status> {
        let was_applied = self.etcd.transact(request, TRANSACTION_TIMEOUT).await?.succeeded;
        Ok(was_applied || self.etcd.get(SEQUENCE).await?.is_some_and(|stored| stored.value == sequence))
    }

    pub(super) async fn resign(self) {
        let revocation = self.etcd.call(SHORT_TIMEOUT, async |channel| {
            LeaseClient::new(channel).lease_revoke(LeaseRevokeRequest { id: self.lease }).await
        });
        if let Err(status) = revocation.await {
            tracing::debug!(error = status.message(), "cannot revoke the leader's lease, which will run out");
        }
    }
}
