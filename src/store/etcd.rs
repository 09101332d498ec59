//! Calls to etcd, each sent to the member that last answered.

use std::{
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use anyhow::{Context, ensure};
use tonic::{
    Code, Response, Status,
    transport::{Channel, Identity},
};

use crate::{
    model::{Address, ErrorKind, Result},
    system::read_file,
    transport::dial::{self, Security},
    wire::{
        etcd::{KeyValue, RangeRequest, RangeResponse, TxnRequest, TxnResponse, kv_client::KvClient},
        is_transient, root_cause,
    },
};

/// The target size of a page. Records range from bytes to a mebibyte, so the number of keys to ask for is worked out
/// from the size of the previous page.
const PAGE_BYTES: usize = 16 << 20;
const FIRST_PAGE_KEYS: usize = 64;
/// Pages are large, because in etcd 3.4 each one costs as much as reading all keys after it.
const MOST_PAGE_KEYS: usize = 20_000;
/// A page can be larger than was planned, where large records follow small ones. It is then asked for in parts.
const LARGEST_PAGE_BYTES: usize = 8 * PAGE_BYTES;
/// etcd answers with this while it is behind with applying writes. The text is compared, since a full disk has the same
/// code.
const BUSY: &str = "etcdserver: too many requests";
pub(super) const SHORT_TIMEOUT: Duration = Duration::from_millis(700);

#[derive(Clone, Debug)]
pub struct EtcdOptions {
    pub members: Vec<Address>,
    /// Clusters with different prefixes can share one etcd.
    pub prefix: String,
    pub security: Security,
    /// The certificate and key that this server shows to etcd.
    pub identity: Option<(PathBuf, PathBuf)>,
}

#[derive(Clone)]
pub struct Etcd {
    members: Arc<[(Address, Channel)]>,
    current: Arc<AtomicUsize>,
    prefix: String,
}

impl Etcd {
    /// Connects lazily.
    pub fn new(options: &EtcdOptions) -> anyhow::Result<Self> {
        ensure!(!options.members.is_empty(), "no member of etcd is given");
        let members = options.members.iter().map(|address| Ok((address.clone(), channel(address, options)?)));
        let prefix = options.prefix.trim_end_matches('/').to_owned();
        Ok(Self { members: members.collect::<Result<_>>()?, current: Arc::default(), prefix })
    }

    /// Puts a NUL after the prefix. No typed prefix contains one, so no cluster's keys lie within another's.
    pub(super) fn key(&self, name: &str) -> Vec<u8> {
        format!("{}/\0{name}", self.prefix).into_bytes()
    }

    /// Makes one try. After a failure, the next call goes to the next member.
    pub(super) async fn call<T, F>(&self, timeout: Duration, call: impl FnOnce(Channel) -> F) -> Result<T, Status>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let current = self.current.load(Ordering::Relaxed);
        let (address, channel) = &self.members[current % self.members.len()];
        let answer = tokio::time::timeout(timeout, call(channel.clone()))
            .await
            .unwrap_or_else(|_| Err(Status::unavailable("no answer")));
        answer.map(Response::into_inner).map_err(|status| {
            _ = self.current.compare_exchange(current, current + 1, Ordering::Relaxed, Ordering::Relaxed);
            let code =
                if is_transient(&status) || status.message() == BUSY { Code::Unavailable } else { status.code() };
            let cause = std::error::Error::source(&status).map_or(status.message().to_owned(), root_cause);
            Status::new(code, format!("etcd at {address}: {cause}"))
        })
    }

    async fn range(&self, request: RangeRequest, timeout: Duration) -> Result<RangeResponse, Status> {
        self.call(timeout, async |channel| {
            KvClient::new(channel).max_decoding_message_size(LARGEST_PAGE_BYTES).range(request).await
        })
        .await
    }

    pub(super) async fn get(&self, name: &str) -> Result<Option<KeyValue>, Status> {
        Ok(self.range(RangeRequest { key: self.key(name), ..Default::default() }, SHORT_TIMEOUT).await?.kvs.pop())
    }

    pub(super) async fn transact(&self, request: TxnRequest, timeout: Duration) -> Result<TxnResponse, Status> {
        self.call(timeout, async |channel| KvClient::new(channel).txn(request).await).await
    }

    /// The values of all keys in the folder. Only the leader writes there, so the pages need no common revision.
    pub(super) async fn values_in(&self, folder: &str) -> anyhow::Result<Vec<bytes::Bytes>> {
        // "0" is the character after "/".
        let mut key = self.key(&format!("{folder}/"));
        let range_end = self.key(&format!("{folder}0"));
        let mut values = Vec::new();
        let mut page_keys = FIRST_PAGE_KEYS;
        loop {
            let request = RangeRequest { key: key.clone(), range_end: range_end.clone(), limit: page_keys as i64 };
            let page = match self.range(request, Duration::from_secs(60)).await {
                Ok(page) => page,
                // The first case is this client's limit on the size of a page, and the second is etcd's.
                Err(status)
                    if matches!(status.code(), Code::OutOfRange | Code::ResourceExhausted)
                        && page_keys > FIRST_PAGE_KEYS =>
                {
                    page_keys = FIRST_PAGE_KEYS;
                    continue;
                }
                Err(status) => return Err(described(status)).context("cannot read the store"),
            };
            let bytes: usize = page.kvs.iter().map(|pair| pair.value.len()).sum();
            page_keys = (page_keys * PAGE_BYTES / bytes.max(1)).clamp(1, MOST_PAGE_KEYS.min(2 * page_keys));
            let next = page.kvs.last().filter(|_| page.more).map(|last| [&last.key[..], b"\0"].concat());
            values.extend(page.kvs.into_iter().map(|pair| pair.value.into()));
            let Some(next) = next else { return Ok(values) };
            key = next;
        }
    }
}

/// Keeps only the part of a status that says what went wrong.
pub(super) fn described(status: Status) -> anyhow::Error {
    let kind = if status.code() == Code::Unavailable { ErrorKind::Unavailable } else { ErrorKind::Other };
    kind.because(status.message()).into()
}

fn channel(address: &Address, options: &EtcdOptions) -> Result<Channel> {
    options.security.check(address, "https:// and --etcd-ca")?;
    let mut tls =
        options.security.uses_tls(address).then(|| dial::tls_config(address, &options.security)).transpose()?;
    if let Some((certificate, key)) = &options.identity {
        let identity = Identity::from_pem(read_file("certificate", certificate)?, read_file("key", key)?);
        tls = tls.map(|tls| tls.identity(identity));
    }
    // etcd ends connections that ping more often than every 5 s.
    Ok(dial::endpoint(address, tls)?
        .connect_timeout(SHORT_TIMEOUT)
        .http2_keep_alive_interval(Duration::from_secs(10))
        .connect_lazy())
}
