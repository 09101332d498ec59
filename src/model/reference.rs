//! The two ways to name a group or an actor.

use std::fmt;

use super::{Error, Id, Result, limits};

/// An id or a name.
#[derive(Clone, Debug, PartialEq)]
pub enum Reference<I> {
    Id(I),
    Name { namespace: String, name: String },
}

impl<I: Id> Reference<I> {
    /// Reads an id, or else takes the text as a name. Names cannot have the form of an id.
    pub fn parse(name_or_id: &str, namespace: &str) -> Self {
        name_or_id
            .parse()
            .map_or_else(|_| Self::Name { namespace: namespace.into(), name: name_or_id.into() }, Self::Id)
    }

    /// Checks a name that is about to be given. An empty one means none.
    pub(crate) fn check_name(name: &str, namespace: &str) -> Result<()> {
        limits::check_name("name", name)?;
        limits::check_name("namespace", namespace)?;
        if name.parse::<I>().is_ok() {
            return Err(Error::invalid(format!("the name {name:?} has the form of an id; choose another")));
        }
        Ok(())
    }
}

impl<I: Id> From<I> for Reference<I> {
    fn from(id: I) -> Self {
        Self::Id(id)
    }
}

impl<I: Id> fmt::Display for Reference<I> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Id(id) => write!(f, "{id}"),
            Self::Name { namespace, name } if namespace.is_empty() => write!(f, "{} {name:?}", I::KIND),
            Self::Name { namespace, name } => write!(f, "{} {name:?} in namespace {namespace:?}", I::KIND),
        }
    }
}
