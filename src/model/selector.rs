//! Node labels, and selectors over them in Kubernetes' syntax.

use std::{collections::BTreeMap, fmt, str::FromStr};

use itertools::Itertools;

use super::{Error, Result, limits};

pub type Labels = BTreeMap<String, String>;

/// Requirements on a node's labels, such as `zone in (a,b),tier!=spot,!busy`. The default matches every node.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Selector(Vec<Requirement>);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Requirement {
    key: String,
    /// Empty for a test of whether the label exists.
    values: Vec<String>,
    negated: bool,
}

impl Selector {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn matches(&self, labels: &Labels) -> bool {
        self.0.iter().all(|Requirement { key, values, negated }| {
            labels.get(key).is_some_and(|value| values.is_empty() || values.contains(value)) != *negated
        })
    }

    /// Adds the requirement that `key` is `value`.
    pub fn and(mut self, key: &str, value: &str) -> Self {
        self.0.push(Requirement { key: key.into(), values: vec![value.into()], negated: false });
        self
    }
}

/// Refuses a label that no selector could name.
pub fn check_label(key: &str, value: &str) -> Result<()> {
    let plain = |text: &str| {
        text.len() <= limits::NAME_BYTES && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_./".contains(c))
    };
    match [key, value].into_iter().find(|text| !plain(text)) {
        Some(text) => Err(Error::invalid(format!("{text:?}: labels are up to 253 letters, digits and - _ . /"))),
        None if key.is_empty() => Err(Error::invalid("a label has no key")),
        None => Ok(()),
    }
}

impl FromStr for Selector {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        limits::check("bytes in a selector", text.len(), limits::SELECTOR_BYTES)?;
        if text.trim().is_empty() {
            return Ok(Self::default());
        }
        let mut in_set = false;
        let clauses = text.split(|c| {
            in_set = c == '(' || (in_set && c != ')');
            c == ',' && !in_set
        });
        let requirements = clauses.map(|clause| clause.trim().parse()).collect::<Result<Vec<Requirement>>>();
        let requirements = requirements.map_err(|error| error.within(format!("the selector {text:?}")))?;
        let selector = Self(requirements.into_iter().sorted().dedup().collect());
        // A selector is stored in its printed form, which can be longer than the input and must parse again.
        limits::check("bytes in a selector", selector.to_string().len(), limits::SELECTOR_BYTES)?;
        Ok(selector)
    }
}

impl FromStr for Requirement {
    type Err = Error;

    fn from_str(clause: &str) -> Result<Self> {
        let (key, values, negated) = if let Some((head, set)) = clause.split_once('(') {
            match (head.split_whitespace().collect_tuple(), set.strip_suffix(')')) {
                (Some((key, operator @ ("in" | "notin"))), Some(set)) => {
                    (key, set.split(',').collect(), operator == "notin")
                }
                _ => return Err(Error::invalid("write a set as KEY in (A,B) or KEY notin (A,B)")),
            }
        } else if let Some((key, value)) = clause.split_once("!=") {
            (key, vec![value], true)
        } else if let Some((key, value)) = clause.split_once("==").or_else(|| clause.split_once('=')) {
            (key, vec![value], false)
        } else {
            (clause.strip_prefix('!').unwrap_or(clause), vec![], clause.starts_with('!'))
        };
        let key = key.trim();
        let values: Vec<String> = values.into_iter().map(|value| value.trim().to_owned()).sorted().dedup().collect();
        check_label(key, "")?;
        values.iter().try_for_each(|value| check_label(key, value))?;
        Ok(Self { key: key.into(), values, negated })
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let clauses = self.0.iter().map(|Requirement { key, values, negated }| match (values.as_slice(), negated) {
            ([], false) => key.clone(),
            ([], true) => format!("!{key}"),
            ([value], false) => format!("{key}={value}"),
            ([value], true) => format!("{key}!={value}"),
            (_, false) => format!("{key} in ({})", values.join(",")),
            (_, true) => format!("{key} notin ({})", values.join(",")),
        });
        write!(f, "{}", clauses.format(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_operator_matches_as_in_kubernetes() {
        let labels = Labels::from([("zone".into(), "a".into()), ("ssd".into(), String::new())]);
        let matching =
            ["", "zone=a", "zone == a", "zone in (b, a),ssd", "rack!=1", "rack notin (1,2)", "!rack", "ssd="];
        let others = ["zone=b", "zone!=a", "zone notin (a,b)", "rack", "!ssd", "zone=a,rack in (1)"];
        for text in matching.into_iter().chain(others) {
            let selector: Selector = text.parse().unwrap();
            assert_eq!(selector.matches(&labels), matching.contains(&text), "{text}");
            assert_eq!(selector.to_string().parse(), Ok(selector));
        }
    }

    #[test]
    fn a_selector_that_would_be_too_long_once_stored_is_refused() {
        let text = (0..400).map(|key| format!("k{key:03} in(a,b)")).join(",");
        let fitting = &text[..text[..limits::SELECTOR_BYTES].rfind(')').unwrap() + 1];
        assert!(fitting.parse::<Selector>().is_err());
    }

    #[test]
    fn malformed_selectors_are_refused() {
        for text in ["=a", "a=b,", "zone in a", "zone in (a", "zone within (a)", "a b", "a=b=c", "a>1"] {
            assert!(text.parse::<Selector>().is_err(), "{text}");
        }
    }
}
