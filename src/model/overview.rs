//! What the status page asks for, and what it gets.

use std::{fmt, str::FromStr};

use super::{
    ActorId, Error, GroupId, JobId, NodeId, Resource, Time,
    history::Event,
    views::{ActorView, GroupView, JobView, NodeView, Totals},
};

/// The one thing that a view is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Subject {
    Job(JobId),
    Actor(ActorId),
    Group(GroupId),
    Node(NodeId),
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Job(id) => id.fmt(f),
            Self::Actor(id) => id.fmt(f),
            Self::Group(id) => id.fmt(f),
            Self::Node(id) => id.fmt(f),
        }
    }
}

impl FromStr for Subject {
    type Err = Error;

    fn from_str(id: &str) -> Result<Self, Error> {
        let parsed = id.parse().map(Self::Job).or_else(|_| id.parse().map(Self::Actor));
        parsed.or_else(|_| id.parse().map(Self::Group)).or_else(|_| id.parse().map(Self::Node))
    }
}

#[derive(Debug)]
pub enum Filter {
    /// All that has this text in its id, its name or the like, whatever the letter case.
    Search(String),
    /// The subject, and all that has to do with it.
    Around(Subject),
}

/// The most interesting of the things that match.
#[derive(Debug)]
pub struct Listing<T> {
    pub items: Vec<T>,
    pub total: usize,
}

#[derive(Debug)]
pub struct Overview {
    pub totals: Totals,
    pub samples: Vec<Sample>,
    pub jobs: Listing<JobView>,
    pub actors: Listing<ActorView>,
    pub groups: Listing<GroupView>,
    pub nodes: Listing<NodeView>,
    pub events: Listing<Event>,
}

/// The cluster at one moment.
#[derive(Clone, Copy, Debug)]
pub struct Sample {
    pub time: Time,
    /// These count the tasks that had ended by then.
    pub succeeded: u64,
    pub failed: u64,
    /// The part of each of [`Sample::RESOURCES`] that is booked, if the cluster has any of it.
    pub booked: [Option<f64>; 3],
}

impl Sample {
    pub const RESOURCES: [Resource; 3] = [Resource::Cpu, Resource::Gpu, Resource::Memory];
}
