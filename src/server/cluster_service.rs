//! `ClusterService`: health, metadata, status, nodes, quotas, events and backups.

use std::sync::Arc;

use itertools::Itertools;
use tonic::{Request, Response, Status};

use super::{Storage, context::Shared, peers::stepped_down, role::Role, streams::Replies};
use crate::{
    model::{Error, ErrorKind, NodeId, PROTOCOL_REVISION, VERSION, limits, messages::batches},
    wire::{
        api::{self, cluster_service_client::ClusterServiceClient, cluster_service_server::ClusterService},
        quota_from,
        values::{id_text, page_start},
    },
};

pub struct Cluster(pub Arc<Shared>);

impl Cluster {
    async fn are_alive(&self, request: api::CheckAliveRequest) -> Result<Vec<bool>, Status> {
        let role = self.0.role.borrow().clone();
        if let Role::Standby(leader) = role {
            let answer = ClusterServiceClient::new(leader.connection.channel.clone()).check_alive(request).await;
            return Ok(answer.map_err(Error::from)?.into_inner().nodes_alive);
        }
        let nodes: Vec<NodeId> = request.node_ids.iter().map(|id| id.parse()).try_collect()?;
        Ok(self.0.call(|driver| Ok(nodes.into_iter().map(|node| driver.scheduler.is_alive(node)).collect())).await?)
    }
}

#[tonic::async_trait]
impl ClusterService for Cluster {
    type BackupStream = Replies<api::BackupResponse>;

    async fn check_alive(
        &self,
        request: Request<api::CheckAliveRequest>,
    ) -> Result<Response<api::CheckAliveResponse>, Status> {
        let request = request.into_inner();
        let refusal = Some(self.0.role.borrow()).filter(|role| !self.0.is_ready(role)).map(|role| role.refusal());
        let nodes_alive = match refusal {
            Some(refusal) => return Err(refusal.into()),
            None if request.node_ids.is_empty() => Vec::new(),
            // The future is boxed, so that the plain check does not pay for its size.
            None => Box::pin(self.are_alive(request)).await?,
        };
        Ok(Response::new(api::CheckAliveResponse {
            version: VERSION.into(),
            protocol_revision: PROTOCOL_REVISION,
            nodes_alive,
        }))
    }

    async fn get_cluster_metadata(
        &self,
        request: Request<api::GetClusterMetadataRequest>,
    ) -> Result<Response<api::GetClusterMetadataResponse>, Status> {
        let Self(shared) = self;
        let nonce = request.into_inner().nonce;
        limits::check("bytes in the nonce", nonce.len(), 64)?;
        let (cluster_id, leader) = match &*shared.role.borrow() {
            Role::Leader(handle) => (handle.cluster.to_string(), shared.advertise.to_string()),
            Role::Standby(leader) => (leader.cluster_id.clone(), leader.address.to_string()),
            Role::Starting | Role::Stopping => Default::default(),
        };
        Ok(Response::new(api::GetClusterMetadataResponse {
            cluster_id,
            version: VERSION.into(),
            protocol_revision: PROTOCOL_REVISION,
            store: if matches!(shared.options.storage, Storage::Etcd(_)) { "etcd" } else { "redb" }.into(),
            leader,
            start_time: Some(shared.started.into()),
            limits: limits::PUBLISHED.into_iter().map(|(name, limit)| (name.into(), limit as u64)).collect(),
            proof: if nonce.is_empty() { Vec::new() } else { shared.token.read().proof(&nonce) }.into(),
        }))
    }

    async fn get_cluster_status(
        &self,
        _: Request<api::GetClusterStatusRequest>,
    ) -> Result<Response<api::GetClusterStatusResponse>, Status> {
        Ok(Response::new(self.0.read_history(|scheduler| Ok(scheduler.status())).await?.into()))
    }

    async fn list_nodes(
        &self,
        request: Request<api::ListNodesRequest>,
    ) -> Result<Response<api::ListNodesResponse>, Status> {
        let first = page_start(&request.get_ref().page_token)?;
        let size = request.get_ref().page_size as usize;
        let page = self.0.call(move |driver| Ok(driver.scheduler.nodes(first, size))).await?;
        Ok(Response::new(api::ListNodesResponse {
            nodes: page.items.into_iter().map_into().collect(),
            next_page_token: id_text(page.next),
        }))
    }

    async fn set_quota(
        &self,
        request: Request<api::SetQuotaRequest>,
    ) -> Result<Response<api::SetQuotaResponse>, Status> {
        let (namespace, quota) = quota_from(request.into_inner())?;
        let quota = self.0.call(move |driver| driver.scheduler.set_quota(namespace, quota)).await?;
        Ok(Response::new(api::SetQuotaResponse { quota: Some(quota.into()) }))
    }

    async fn list_quotas(
        &self,
        _: Request<api::ListQuotasRequest>,
    ) -> Result<Response<api::ListQuotasResponse>, Status> {
        let quotas = self.0.call(|driver| Ok(driver.scheduler.quotas())).await?;
        Ok(Response::new(api::ListQuotasResponse { quotas: quotas.into_iter().map_into().collect() }))
    }

    async fn list_events(
        &self,
        _: Request<api::ListEventsRequest>,
    ) -> Result<Response<api::ListEventsResponse>, Status> {
        let events = self.0.read_history(|scheduler| Ok(scheduler.events())).await?;
        Ok(Response::new(api::ListEventsResponse { events: events.into_iter().map_into().collect() }))
    }

    async fn backup(&self, _: Request<api::BackupRequest>) -> Result<Response<Self::BackupStream>, Status> {
        self.0.read_history(|_| Ok(())).await?;
        let records = self.0.handle()?.store.read().await.ok_or_else(stepped_down)?;
        let records = records.map_err(|error| ErrorKind::Other.because(format!("{error:#}")))?;
        let responses = batches(records, |record| record.len() + 8).map(|records| Ok(api::BackupResponse { records }));
        Ok(Response::new(Box::pin(futures_util::stream::iter(responses))))
    }

    async fn drain_node(
        &self,
        request: Request<api::DrainNodeRequest>,
    ) -> Result<Response<api::DrainNodeResponse>, Status> {
        let node = self.0.call(move |driver| driver.scheduler.drain_node(&request.get_ref().node)).await?;
        Ok(Response::new(api::DrainNodeResponse { node: Some(node.into()) }))
    }
}
