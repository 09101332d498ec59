//! Asks the nodes about running work, and puts their answers together.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures_util::Stream;
use itertools::Itertools;
use prost::Message;
use rustc_hash::{FxHashMap, FxHashSet};

use super::{context::Shared, questions::Answers};
use crate::{
    model::{
        Error, NodeId, Result,
        inspection::{Inspection, Question},
        limits,
        messages::ToNode,
        views::Whereabouts,
    },
    wire::api,
};

const DEFAULT_LIMIT: usize = 100;
/// Nodes count as silent once none has answered for this long. For stacks, a node itself waits for its processes.
const PATIENCE: Duration = Duration::from_secs(2);
const PATIENCE_FOR_STACKS: Duration = Duration::from_secs(4);
const FOLLOW_INTERVAL: Duration = Duration::from_millis(250);
/// What one round of questions gets of output, from all nodes together and from each at least.
const ROUND_BYTES: usize = 4 * limits::FRAME_BYTES;
const LEAST_BYTES: usize = 4096;

/// One question to each node that may have some of the target.
struct Round {
    found: Whereabouts,
    answers: Answers,
}

impl Round {
    /// `question` is given the node, and how many are asked. What an `earlier` round found is asked about once more, since
    /// it may have printed and ended meanwhile.
    async fn start(
        shared: &Shared,
        target: api::Target,
        earlier: Option<Whereabouts>,
        question: impl Fn(NodeId, usize) -> Question + Send + 'static,
    ) -> Result<Self> {
        shared
            .call(move |driver| {
                let found = driver.scheduler.whereabouts(&target.id_or_name, &target.namespace)?;
                let both = || [&found].into_iter().chain(&earlier);
                let ids = found
                    .ids
                    .as_ref()
                    .map(|_| both().flat_map(|it| it.ids.iter().flatten().copied()).unique().collect_vec());
                let nodes = both().flat_map(|it| &it.nodes).map(|(id, _)| *id).unique().collect_vec();
                let answers = driver.ask(nodes.iter().copied(), |read, node| {
                    let question = question(node, nodes.len());
                    ToNode::Inspect(Inspection { read, ids: ids.clone(), index: target.index, question })
                });
                Ok(Self { found, answers })
            })
            .await
    }

    async fn next(&mut self, patience: Duration) -> Result<Option<(NodeId, api::InspectionAnswer)>> {
        let answer = self.answers.next(patience).await?;
        Ok(answer.map(|(node, data)| (node, data.ok().and_then(|data| Message::decode(data).ok()).unwrap_or_default())))
    }

    fn silent_nodes(&self) -> impl Iterator<Item = String> {
        self.found.nodes.iter().filter(|(id, _)| self.answers.is_missing(*id)).map(|(_, spec)| spec.name.clone())
    }
}

pub async fn list_tasks(shared: &Shared, request: api::ListTasksRequest) -> Result<api::ListTasksResponse> {
    let api::ListTasksRequest { target, limit, stacks: with_stacks } = request;
    let (most, patience) =
        if with_stacks { (limits::LISTED_STACKS, PATIENCE_FOR_STACKS) } else { (limits::LISTED_TASKS, PATIENCE) };
    let limit = if limit == 0 { DEFAULT_LIMIT } else { limit as usize };
    limits::check("tasks to list", limit, most)?;
    let mut round =
        Round::start(shared, target.unwrap_or_default(), None, move |_, _| Question::Tasks { limit, with_stacks })
            .await?;
    let (mut tasks, mut total) = (Vec::new(), 0u64);
    while let Some((_, answer)) = round.next(patience).await? {
        total = total.saturating_add(answer.total);
        tasks.extend(answer.tasks);
        if tasks.len() > 2 * limit {
            api::RunningTask::keep_oldest(&mut tasks, limit);
        }
    }
    api::RunningTask::keep_oldest(&mut tasks, limit);
    Ok(api::ListTasksResponse { tasks, total, silent_nodes: round.silent_nodes().collect() })
}

pub fn logs(
    shared: Arc<Shared>,
    request: api::StreamLogsRequest,
) -> impl Stream<Item = Result<api::StreamLogsResponse>> {
    async_stream::try_stream! {
        let target = request.target.filter(|target| !target.id_or_name.is_empty());
        let target = target.ok_or_else(|| Error::invalid("name a job or an actor"))?;
        let positions = request.positions.iter().map(|(node, position)| Ok((node.parse()?, *position)));
        let mut positions = positions.collect::<Result<FxHashMap<NodeId, u64>>>()?;
        let mut earlier = None;
        let mut were_silent = FxHashSet::default();
        // A call that does not follow ends all the same if the work prints faster than it is read.
        let mut rounds_left = limits::ENDED_LOGS_BYTES / LEAST_BYTES;
        loop {
            let known = positions.clone();
            let mut round = Round::start(&shared, target.clone(), earlier.take(), move |node, count| Question::Logs {
                after: known.get(&node).copied().unwrap_or(0),
                most_bytes: (ROUND_BYTES / count).clamp(LEAST_BYTES, limits::BATCH_BYTES),
            }).await?;
            let is_single = round.found.is_single;
            let mut has_more = false;
            while let Some((node, answer)) = round.next(PATIENCE).await? {
                has_more |= answer.has_more;
                if !answer.pieces.is_empty() {
                    positions.insert(node, answer.position);
                    let positions = BTreeMap::from([(node.to_string(), answer.position)]);
                    yield api::StreamLogsResponse { pieces: answer.pieces, positions, is_single, silent_nodes: Vec::new() };
                }
            }
            let silent_nodes: Vec<_> = round.silent_nodes().filter(|name| were_silent.insert(name.clone())).collect();
            if !silent_nodes.is_empty() {
                yield api::StreamLogsResponse { silent_nodes, is_single, ..Default::default() };
            }
            rounds_left = rounds_left.saturating_sub(1);
            let may_end = !request.follow || round.found.has_ended;
            if may_end && (!has_more || (rounds_left == 0 && !request.follow)) {
                break;
            }
            earlier = Some(round.found);
            if !has_more {
                tokio::time::sleep(FOLLOW_INTERVAL).await;
            }
        }
    }
}
