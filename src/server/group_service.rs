//! `PlacementGroupService`.

use std::{sync::Arc, time::Duration};

use futures_util::StreamExt;
use itertools::Itertools;
use tokio::time::{Instant, timeout_at};
use tonic::{Request, Response, Status};

use super::{context::Shared, streams::Replies};
use crate::{
    model::{GroupId, GroupRef, GroupState, Result, views::GroupView},
    wire::{
        api::{self, placement_group_service_server::PlacementGroupService},
        bundles_from, reference_from,
        values::{duration_from, id_text, page_start, request_id},
    },
};

pub struct Groups(pub Arc<Shared>);

fn is_waiting(group: &GroupView) -> bool {
    matches!(group.state, GroupState::Pending | GroupState::Repairing)
}

/// The group as it is, and a future that ends when it next changes, unless it is removed.
async fn observe(shared: &Shared, id: GroupId) -> Result<(GroupView, Option<impl Future<Output = ()> + use<>>)> {
    shared
        .call(move |driver| {
            let group = driver.scheduler.group(&id.into())?;
            let change = (group.state != GroupState::Removed).then(|| driver.group_watchers.next_change(id));
            Ok((group, change))
        })
        .await
}

impl Groups {
    /// The group, once it has stopped waiting or the time is up.
    async fn after_waiting(&self, group: GroupView, wait: Option<Duration>) -> Result<Option<api::PlacementGroup>> {
        let Some(deadline) = wait.filter(|_| is_waiting(&group)).map(|wait| Instant::now() + wait) else {
            return Ok(Some(group.into()));
        };
        loop {
            match observe(&self.0, group.record.id).await? {
                (group, Some(change)) if is_waiting(&group) && Instant::now() < deadline => {
                    _ = timeout_at(deadline, change).await
                }
                (group, _) => return Ok(Some(group.into())),
            }
        }
    }

    async fn find(&self, reference: GroupRef) -> Result<GroupView> {
        self.0.call(move |driver| driver.scheduler.group(&reference)).await
    }
}

#[tonic::async_trait]
impl PlacementGroupService for Groups {
    type WatchStream = Replies<api::WatchResponse>;

    async fn create_or_get(
        &self,
        request: Request<api::CreateOrGetRequest>,
    ) -> Result<Response<api::CreateOrGetResponse>, Status> {
        let wait = duration_from(request.get_ref().wait, "wait")?;
        let request = request.into_inner().try_into()?;
        let (outcome, group) = self.0.call(|driver| driver.scheduler.create_or_get(request)).await?;
        let group = self.after_waiting(group, wait).await?;
        Ok(Response::new(api::CreateOrGetResponse { outcome: api::Outcome::from(outcome).into(), group }))
    }

    async fn get(
        &self,
        request: Request<api::PlacementGroupServiceGetRequest>,
    ) -> Result<Response<api::PlacementGroupServiceGetResponse>, Status> {
        let api::PlacementGroupServiceGetRequest { id, name, namespace, wait } = request.into_inner();
        let group = self.find(reference_from(&id, name, namespace)?).await?;
        let group = self.after_waiting(group, duration_from(wait, "wait")?).await?;
        Ok(Response::new(api::PlacementGroupServiceGetResponse { group }))
    }

    async fn list(
        &self,
        request: Request<api::PlacementGroupServiceListRequest>,
    ) -> Result<Response<api::PlacementGroupServiceListResponse>, Status> {
        let api::PlacementGroupServiceListRequest { page_size, page_token, namespace } = request.into_inner();
        let first = page_start(&page_token)?;
        let page = self
            .0
            .call(move |driver| Ok(driver.scheduler.groups(namespace.as_deref(), first, page_size as usize)))
            .await?;
        let groups = page.items.into_iter().map_into().collect();
        Ok(Response::new(api::PlacementGroupServiceListResponse { groups, next_page_token: id_text(page.next) }))
    }

    async fn watch(&self, request: Request<api::WatchRequest>) -> Result<Response<Self::WatchStream>, Status> {
        let api::WatchRequest { id, name, namespace } = request.into_inner();
        let id = self.find(reference_from(&id, name, namespace)?).await?.record.id;
        let shared = self.0.clone();
        let changes = async_stream::try_stream! {
            loop {
                let (group, change) = observe(&shared, id).await?;
                yield api::WatchResponse { group: Some(group.into()) };
                let Some(change) = change else { break };
                change.await;
            }
        };
        Ok(Response::new(changes.boxed()))
    }

    async fn add_bundles(
        &self,
        request: Request<api::AddBundlesRequest>,
    ) -> Result<Response<api::AddBundlesResponse>, Status> {
        let request = request.into_inner();
        let reference = reference_from(&request.id, request.name, request.namespace)?;
        let wait = duration_from(request.wait, "wait")?;
        let bundles = bundles_from(request.bundles)?;
        let request_id = request_id(request.request_id)?;
        let group = self
            .0
            .call(move |driver| {
                driver.scheduler.add_bundles(&reference, bundles, request_id, request.fail_if_infeasible)
            })
            .await?;
        Ok(Response::new(api::AddBundlesResponse { group: self.after_waiting(group, wait).await? }))
    }

    async fn withdraw_bundles(
        &self,
        request: Request<api::WithdrawBundlesRequest>,
    ) -> Result<Response<api::WithdrawBundlesResponse>, Status> {
        let api::WithdrawBundlesRequest { id, name, namespace } = request.into_inner();
        let reference = reference_from(&id, name, namespace)?;
        let group = self.0.call(move |driver| driver.scheduler.withdraw_bundles(&reference)).await?;
        Ok(Response::new(api::WithdrawBundlesResponse { group: Some(group.into()) }))
    }

    async fn remove_bundles(
        &self,
        request: Request<api::RemoveBundlesRequest>,
    ) -> Result<Response<api::RemoveBundlesResponse>, Status> {
        let api::RemoveBundlesRequest { id, name, namespace, indexes } = request.into_inner();
        let reference = reference_from(&id, name, namespace)?;
        let indexes = indexes.into_iter().collect();
        let group = self.0.call(move |driver| driver.scheduler.remove_bundles(&reference, indexes)).await?;
        Ok(Response::new(api::RemoveBundlesResponse { group: Some(group.into()) }))
    }

    async fn remove(&self, request: Request<api::RemoveRequest>) -> Result<Response<api::RemoveResponse>, Status> {
        let api::RemoveRequest { id, name, namespace } = request.into_inner();
        let reference = reference_from(&id, name, namespace)?;
        let group = self.0.call(move |driver| driver.scheduler.remove_group(&reference)).await?;
        Ok(Response::new(api::RemoveResponse { group: Some(group.into()) }))
    }
}
