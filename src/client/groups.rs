//! Calls about placement groups.

use std::time::Duration;

use super::{Client, REPLY_BYTES, Service, countdown, new_request_id};
use crate::{
    model::{Bundle, ErrorKind, GroupId, GroupRef, GroupRequest, GroupSpec, Result},
    wire::{
        api::{self, placement_group_service_client::PlacementGroupServiceClient},
        bundles_to,
    },
};

fn stub(service: Service) -> PlacementGroupServiceClient<Service> {
    PlacementGroupServiceClient::new(service).max_decoding_message_size(REPLY_BYTES)
}

impl api::PlacementGroup {
    /// The id, for a [`JobSpec`](crate::JobSpec) or a [`GroupRef`].
    pub fn group_id(&self) -> Result<GroupId> {
        self.id.parse()
    }
}

impl Client {
    /// Inherits the caller's group, finds the one of that name, or creates a detached one. Then waits up to `wait` for
    /// it to be ready. Inside a task, the request's `current` and `inherit` are filled in.
    pub async fn create_or_get(&self, request: GroupRequest, wait: Duration) -> Result<api::CreateOrGetResponse> {
        let caller = self.settings.caller;
        let left = countdown(wait);
        let request = api::CreateOrGetRequest::from(GroupRequest {
            current: request.current.or(caller.group),
            inherit: request.inherit || caller.inherit,
            request_id: request.request_id.or_else(|| Some(new_request_id())),
            spec: GroupSpec { namespace: self.settings.namespace_or_own(&request.spec.namespace), ..request.spec },
            ..request
        });
        self.call(|service| {
            let request = api::CreateOrGetRequest { wait: left(), ..request.clone() };
            async { stub(service).create_or_get(request).await }
        })
        .await
    }

    /// The group, after waiting up to `wait` for it to be ready or removed.
    pub async fn group(&self, group: &GroupRef, wait: Duration) -> Result<api::PlacementGroup> {
        let left = countdown(wait);
        let response = self.call(|service| {
            let (id, name, namespace) = self.reference_to(group);
            let request = api::PlacementGroupServiceGetRequest { id, name, namespace, wait: left() };
            async { stub(service).get(request).await }
        });
        Ok(response.await?.group.unwrap_or_default())
    }

    /// The live groups of one namespace, or of all.
    pub async fn groups(&self, namespace: Option<&str>) -> Result<Vec<api::PlacementGroup>> {
        Self::all_pages(|page_token| async move {
            let request = &api::PlacementGroupServiceListRequest {
                page_size: 0,
                page_token,
                namespace: namespace.map(Into::into),
            };
            let page = self.call(|service| async move { stub(service).list(request.clone()).await }).await?;
            Ok((page.groups, page.next_page_token))
        })
        .await
    }

    /// Grows a group by all of the bundles or none, and waits up to `wait` for them to be placed.
    pub async fn add_bundles(
        &self,
        group: &GroupRef,
        bundles: &[Bundle],
        fail_if_infeasible: bool,
        wait: Duration,
    ) -> Result<api::PlacementGroup> {
        let request_id = new_request_id();
        let left = countdown(wait);
        let response = self.call(|service| {
            let (id, name, namespace) = self.reference_to(group);
            let bundles = bundles_to(bundles);
            let request = api::AddBundlesRequest {
                id,
                name,
                namespace,
                bundles,
                wait: left(),
                request_id: request_id.clone(),
                fail_if_infeasible,
            };
            async { stub(service).add_bundles(request).await }
        });
        Ok(response.await?.group.unwrap_or_default())
    }

    /// Withdraws the added bundles that have not been placed, and ends the jobs that fit in no other bundle.
    pub async fn withdraw_bundles(&self, group: &GroupRef) -> Result<api::PlacementGroup> {
        let response = self.call(|service| {
            let (id, name, namespace) = self.reference_to(group);
            async { stub(service).withdraw_bundles(api::WithdrawBundlesRequest { id, name, namespace }).await }
        });
        Ok(response.await?.group.unwrap_or_default())
    }

    /// Frees these bundles. The others keep their indexes, and run the tasks that were in these.
    pub async fn remove_bundles(&self, group: &GroupRef, indexes: &[u32]) -> Result<api::PlacementGroup> {
        let response = self.call(|service| {
            let (id, name, namespace) = self.reference_to(group);
            let request = api::RemoveBundlesRequest { id, name, namespace, indexes: indexes.to_vec() };
            async { stub(service).remove_bundles(request).await }
        });
        Ok(response.await?.group.unwrap_or_default())
    }

    pub async fn remove_group(&self, group: &GroupRef) -> Result<api::PlacementGroup> {
        // The group is removed by its id, since a repeat after a lost reply could find the name on a new group.
        let group = &match group {
            GroupRef::Id(_) => group.clone(),
            GroupRef::Name { .. } => match self.group(group, Duration::ZERO).await {
                Err(error) if error.kind == ErrorKind::NotFound => group.clone(),
                live => live?.group_id()?.into(),
            },
        };
        let response = self.call(|service| {
            let (id, name, namespace) = self.reference_to(group);
            async { stub(service).remove(api::RemoveRequest { id, name, namespace }).await }
        });
        Ok(response.await?.group.unwrap_or_default())
    }
}
