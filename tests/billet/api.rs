//! The gRPC API, as a client with only generated stubs sees it.

use std::collections::BTreeSet;

use billet::api::{
    self, job_service_client::JobServiceClient, placement_group_service_client::PlacementGroupServiceClient,
};
use futures_util::future::join_all;
use tonic::{Code, service::interceptor::InterceptedService, transport::Channel};
use tonic_types::StatusExt;

use crate::cluster::Cluster;

type Service = InterceptedService<Channel, billet::Token>;

async fn groups(cluster: &Cluster) -> PlacementGroupServiceClient<Service> {
    PlacementGroupServiceClient::with_interceptor(cluster.channel().await, cluster.token())
}

fn request(name: &str, resource: &str, amount: f64) -> api::CreateOrGetRequest {
    let bundle = api::Bundle { resources: [(resource.into(), amount)].into(), ..Default::default() };
    api::CreateOrGetRequest { name: name.into(), bundles: vec![bundle], ..Default::default() }
}

async fn create(
    cluster: &Cluster,
    request: api::CreateOrGetRequest,
) -> Result<(api::Outcome, api::PlacementGroup), tonic::Status> {
    let reply = groups(cluster).await.create_or_get(request).await?.into_inner();
    Ok((reply.outcome(), reply.group.unwrap()))
}

async fn remove(cluster: &Cluster, name: &str) -> api::PlacementGroup {
    groups(cluster)
        .await
        .remove(api::RemoveRequest { name: name.into(), ..Default::default() })
        .await
        .unwrap()
        .into_inner()
        .group
        .unwrap()
}

#[tokio::test]
async fn of_64_callers_one_creates_the_group_and_it_outlasts_a_kill() {
    let mut cluster = Cluster::start("", &["CPU=4"]);
    let race = async |cluster: &Cluster| {
        join_all((0..64).map(|_| create(cluster, request("one", "CPU", 1.0))))
            .await
            .into_iter()
            .map(Result::unwrap)
            .collect::<Vec<_>>()
    };
    let first = race(&cluster).await;
    assert_eq!(first.iter().filter(|(outcome, _)| *outcome == api::Outcome::Created).count(), 1);
    assert!(first.iter().all(|(_, group)| *group == first[0].1 && group.state() == api::State::Ready));
    cluster.start_server();
    assert_eq!(
        create(&cluster, request("one", "cpu", 1.0)).await.unwrap(),
        (api::Outcome::Existing, first[0].1.clone())
    );

    let (during, _) = tokio::join!(race(&cluster), remove(&cluster, "one"));
    let all = [first, during, race(&cluster).await].concat();
    let created: Vec<_> =
        all.iter().filter(|(outcome, _)| *outcome == api::Outcome::Created).map(|(_, group)| &group.id).collect();
    assert_eq!(
        (created.len(), created.into_iter().collect::<BTreeSet<_>>()),
        (2, all.iter().map(|(_, group)| &group.id).collect())
    );
}

#[tokio::test]
async fn bad_bundles_are_refused_and_leave_the_ledger_untouched() {
    let cluster = Cluster::start("", &["CPU=4"]);
    let amounts = [-4.0, f64::NAN, f64::INFINITY, 0.00001, 0.0].map(|amount| request("bad", "CPU", amount));
    let too_many = api::CreateOrGetRequest {
        bundles: vec![request("", "CPU", 1.0).bundles.remove(0); 10_001],
        ..Default::default()
    };
    for bad in
        amounts.into_iter().chain([request("bad", "", 1.0), request("a\nb", "CPU", 1.0), too_many, Default::default()])
    {
        assert_eq!(create(&cluster, bad).await.unwrap_err().code(), Code::InvalidArgument);
    }
    assert_eq!(cluster.json("group list"), serde_json::json!({}));
    cluster.until_idle();
}

#[tokio::test]
async fn the_outcomes_follow_the_replay_the_inheritance_and_the_name_in_that_order() {
    let cluster = Cluster::start("", &["CPU=4"]);
    let once = api::CreateOrGetRequest { request_id: "once".into(), ..request("outer", "CPU", 1.0) };
    let (_, outer) = create(&cluster, once.clone()).await.unwrap();
    let inner = |inherit| api::CreateOrGetRequest {
        current_placement_group_id: outer.id.clone(),
        inherit_placement_group: inherit,
        ..request("inner", "CPU", 2.0)
    };
    assert_eq!(create(&cluster, inner(false)).await.unwrap().0, api::Outcome::Created);
    assert_eq!(create(&cluster, inner(true)).await.unwrap(), (api::Outcome::Inherited, outer.clone()));
    let elsewhere = api::CreateOrGetRequest { namespace: "other".into(), ..request("outer", "CPU", 0.5) };
    assert_eq!(create(&cluster, elsewhere).await.unwrap().0, api::Outcome::Created);

    let mismatch = create(&cluster, request("outer", "CPU", 2.0)).await.unwrap_err();
    assert_eq!(
        (mismatch.code(), &*mismatch.get_details_error_info().unwrap().reason),
        (Code::AlreadyExists, "SHAPE_MISMATCH")
    );
    assert!(mismatch.message().contains("its bundle 0 is CPU=1, and the request's is CPU=2"));

    assert_eq!(remove(&cluster, "outer").await, remove(&cluster, "outer").await);
    assert_eq!(
        create(&cluster, inner(true)).await.unwrap_err().get_details_error_info().unwrap().reason,
        "GROUP_REMOVED"
    );
    let (outcome, replayed) = create(&cluster, once).await.unwrap();
    assert_eq!((outcome, replayed.state(), replayed.id), (api::Outcome::Created, api::State::Removed, outer.id));
}

#[tokio::test]
async fn a_watch_follows_a_group_through_its_whole_life() {
    let mut cluster = Cluster::start("--node-timeout 2s", &[]);
    create(&cluster, request("watched", "CPU", 1.0)).await.unwrap();
    let mut watch = groups(&cluster)
        .await
        .watch(api::WatchRequest { name: "watched".into(), ..Default::default() })
        .await
        .unwrap()
        .into_inner();
    let mut next = async || watch.message().await.unwrap().map(|change| change.group.unwrap().state());
    assert_eq!(next().await, Some(api::State::Pending));
    cluster.add_agent("--name a");
    assert_eq!(next().await, Some(api::State::Ready));
    cluster.agents.clear();
    assert_eq!(next().await, Some(api::State::Repairing));
    remove(&cluster, "watched").await;
    assert_eq!([next().await, next().await], [Some(api::State::Removed), None]);
}

#[tokio::test]
async fn a_long_list_comes_in_pages_that_default_limits_accept() {
    let cluster = Cluster::start("", &[]);
    let stub = groups(&cluster).await;
    for round in 0..40 {
        let large = |at| api::CreateOrGetRequest {
            bundles: vec![request("", "CPU", 1.0).bundles.remove(0); 100],
            ..request(&format!("{round}-{at}"), "", 0.0)
        };
        join_all((0..50).map(async |at| stub.clone().create_or_get(large(at)).await.unwrap())).await;
    }
    let (mut names, mut page_token) = (BTreeSet::new(), Some(String::new()));
    while let Some(token) = page_token {
        let page = stub
            .clone()
            .list(api::PlacementGroupServiceListRequest { page_token: token, ..Default::default() })
            .await
            .unwrap()
            .into_inner();
        assert!(page.groups.len() < 2000 && page.groups.into_iter().all(|group| names.insert(group.name)));
        page_token = Some(page.next_page_token).filter(|token| !token.is_empty());
    }
    assert_eq!(names.len(), 2000);
}

#[tokio::test]
async fn a_detached_job_is_submitted_once_and_its_results_resume_from_a_cursor() {
    let mut cluster = Cluster::start("", &["CPU=2"]);
    let program = api::job_spec::Program::Command(api::job_spec::Command {
        args: vec!["printf".into(), "{}".into()],
        append_item: false,
    });
    let spec = Some(api::JobSpec { program: Some(program), ..Default::default() });
    let submission = api::SubmitRequest {
        spec,
        payloads: (0..20).map(|item| item.to_string().into()).collect(),
        request_id: "once".into(),
    };
    let mut ids = BTreeSet::new();
    for _ in 0..2 {
        let mut jobs = JobServiceClient::with_interceptor(cluster.channel().await, cluster.token());
        ids.insert(jobs.submit(submission.clone()).await.unwrap().into_inner().job.unwrap().id);
        cluster.start_server();
    }
    let (mut jobs, id) =
        (JobServiceClient::with_interceptor(cluster.channel().await, cluster.token()), ids.pop_first().unwrap());
    assert!(ids.is_empty());

    let (mut cursor, mut outputs) = (0, BTreeSet::new());
    while cursor < 20 {
        let mut stream = jobs
            .stream_results(api::StreamResultsRequest { id: id.clone(), cursor, ..Default::default() })
            .await
            .unwrap()
            .into_inner();
        let result = stream.message().await.unwrap().unwrap().results.remove(0);
        assert!(result.stdout == result.payload && outputs.insert(result.stdout));
        cursor += 1;
    }
    let huge = api::SubmitRequest { payloads: vec![vec![0; 1 << 20].into()], request_id: String::new(), ..submission };
    assert_eq!(jobs.submit(huge).await.unwrap_err().code(), Code::InvalidArgument);
    assert_eq!(jobs.list(api::JobServiceListRequest::default()).await.unwrap().get_ref().jobs.len(), 1);
}
