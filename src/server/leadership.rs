//! Leads on an embedded store. With etcd, stands by until this server wins an election.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use tokio_util::sync::CancellationToken;

use super::{
    Storage,
    context::Shared,
    driver::Driver,
    role::{Leader, Role},
};
use crate::{
    model::{Address, Result, records::Record},
    store::{Campaign, Embedded, Etcd, Store},
    transport::dial::Connection,
    wire::api::{GetClusterMetadataRequest, GetClusterMetadataResponse, cluster_service_client::ClusterServiceClient},
};

const CAMPAIGN_INTERVAL: Duration = Duration::from_millis(100);
const WARNING_INTERVAL: Duration = Duration::from_secs(10);
const LEADER_TIMEOUT: Duration = Duration::from_millis(500);

pub async fn run(shared: &Arc<Shared>, shutdown: &CancellationToken) -> anyhow::Result<()> {
    match &shared.options.storage {
        Storage::Embedded(directory) => {
            let load = async {
                let mut store = Store::Embedded(Embedded::open(directory.clone()).await?);
                store.load().await.map(|records| (store, records))
            };
            let Some((store, records)) = shutdown.run_until_cancelled(load).await.transpose()? else { return Ok(()) };
            lead(shared, store, records, shutdown).await
        }
        Storage::Etcd(options) => take_turns(shared, Etcd::new(options)?, shutdown).await,
    }
}

async fn lead(shared: &Shared, store: Store, records: Vec<Record>, shutdown: &CancellationToken) -> anyhow::Result<()> {
    let set_role = |handle| {
        shared.role.send_replace(match handle {
            Some(handle) => Role::Leader(handle),
            None if shutdown.is_cancelled() => Role::Stopping,
            None => Role::Starting,
        });
    };
    Driver::lead(shared.options.scheduler, shared.monitor.clone(), store, records, shutdown, set_role).await
}

async fn take_turns(shared: &Arc<Shared>, etcd: Etcd, shutdown: &CancellationToken) -> anyhow::Result<()> {
    while let Some((store, records)) = shutdown.run_until_cancelled(stand_by(shared, &etcd)).await.transpose()? {
        if let Err(error) = lead(shared, store, records, shutdown).await {
            tracing::warn!(error = format!("{error:#}"), "stepping down");
            tokio::time::sleep(CAMPAIGN_INTERVAL).await;
        }
    }
    Ok(())
}

/// Forwards to whoever leads, until this server has won and loaded the store.
async fn stand_by(shared: &Arc<Shared>, etcd: &Etcd) -> anyhow::Result<(Store, Vec<Record>)> {
    let mut last_warning: Option<Instant> = None;
    loop {
        // If this server wins and its loop gets stuck, it stops renewing its etcd lease, so that a standby takes over.
        let watched = shared.clone();
        let problem: Option<anyhow::Error> = match etcd
            .campaign(&shared.advertise.to_string(), move || !watched.monitor.is_stuck())
            .await
        {
            Ok(Campaign::Won(leadership)) => {
                forget_leader(shared);
                let mut store = Store::Etcd(leadership);
                match store.load().await {
                    Ok(records) => return Ok((store, records)),
                    Err(error) if Store::is_transient_error(&error) => store.close().await.map(|()| Some(error))?,
                    Err(error) => return store.close().await.and(Err(error)),
                }
            }
            Ok(Campaign::Led { address, revision }) => follow(shared, &address, revision).await.err().map(Into::into),
            Ok(Campaign::Lost) => None,
            Err(error) => {
                forget_leader_unless_it_leads(shared).await;
                Some(error)
            }
        };
        if let Some(error) = problem
            && last_warning.is_none_or(|time| time.elapsed() >= WARNING_INTERVAL)
        {
            last_warning = Some(Instant::now());
            tracing::warn!(error = format!("{error:#}"), "standing by");
        }
        tokio::time::sleep(CAMPAIGN_INTERVAL).await;
    }
}

/// Stops following the leader. This ends the forwarded calls, so that their callers retry and reach the next leader.
fn forget_leader(shared: &Shared) {
    shared.role.send_if_modified(|role| {
        let Role::Standby(leader) = role else { return false };
        leader.connection.close();
        *role = Role::Starting;
        true
    });
}

/// Asks the leader itself when etcd does not answer, since only this server may be cut off from etcd.
async fn forget_leader_unless_it_leads(shared: &Shared) {
    let Role::Standby(leader) = shared.role.borrow().clone() else { return };
    let answer = tokio::time::timeout(4 * LEADER_TIMEOUT, metadata(&leader.connection)).await;
    if !answer.is_ok_and(|answer| answer.is_ok_and(|metadata| metadata.leader == leader.address.to_string())) {
        forget_leader(shared);
    }
}

async fn metadata(connection: &Connection) -> Result<GetClusterMetadataResponse> {
    let mut stub = ClusterServiceClient::new(connection.channel.clone());
    Ok(stub.get_cluster_metadata(GetClusterMetadataRequest::default()).await?.into_inner())
}

/// Keeps a connection to the elected leader, once the leader has proved that it knows the token.
async fn follow(shared: &Shared, address: &str, revision: i64) -> Result<()> {
    let is_following = matches!(&*shared.role.borrow(), Role::Standby(leader) if leader.revision == revision && leader.connection.is_open());
    if is_following {
        return Ok(());
    }
    forget_leader(shared);
    let (address, options): (Address, _) = (address.parse()?, &shared.options);
    options.security.check(&address, "--tls-cert and --tls-key")?;
    let connect = async {
        let connection = Connection::open(&address, &options.security, 0).await?;
        let token = shared.token.read().clone();
        connection.prove(&token).await?;
        metadata(&connection).await.map(|metadata| (connection, metadata))
    };
    // Nothing is forwarded to a server that does not answer as the leader, such as one that is still loading.
    if let Ok(connected) = tokio::time::timeout(LEADER_TIMEOUT, connect).await
        && let (connection, metadata) = connected?
        && metadata.leader == address.to_string()
    {
        tracing::info!(leader = %address, "forwarding to the leader");
        shared.role.send_replace(Role::Standby(Arc::new(Leader {
            address,
            revision,
            cluster_id: metadata.cluster_id,
            connection,
        })));
    }
    Ok(())
}
