//! Which backends a start may use, and in which order: the `[routing]` table.

use serde::Deserialize;

use super::aliases::in_full;
use crate::{Placement, Verdict, glob};

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Routing {
    pub policy: Policy,
    /// The backends for a start that is not pinned and matches no rule.
    pub order: Vec<String>,
    rules: Vec<Rule>,
}

#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Policy {
    #[default]
    Ordered,
    Cheapest,
    Fastest,
}

/// Restricts matching starts to `backends`. A start must match every list, and an empty list
/// matches all starts.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct Rule {
    #[serde(default)]
    images: Vec<String>,
    #[serde(default)]
    experiments: Vec<String>,
    #[serde(default)]
    keys: Vec<String>,
    backends: Vec<String>,
}

/// The properties of a start that routing looks at.
pub struct RoutingQuery<'a> {
    /// The image's names, before and after aliases were applied.
    pub images: Vec<&'a str>,
    pub experiment: Option<&'a str>,
    pub key: Option<&'a str>,
    pub pinned: Option<&'a str>,
}

impl Routing {
    /// Every backend that the table mentions.
    pub fn backends(&self) -> impl Iterator<Item = &String> {
        self.order.iter().chain(self.rules.iter().flat_map(|rule| &rule.backends))
    }

    /// The backends that a start may use, in order. `all` has each backend's name, and whether it is paid.
    /// Notes in `placement` why the others are left out.
    pub fn allowed<'a>(
        &self,
        all: &[(&'a str, bool)],
        start: &RoutingQuery,
        placement: &mut Placement,
    ) -> Vec<&'a str> {
        let is_default =
            |name: &str, is_paid: bool| match all.iter().any(|(it, _)| lists(&self.order, it)) {
                true => lists(&self.order, name),
                false => !is_paid || all.iter().all(|(_, is_paid)| *is_paid),
            };
        let rules =
            Vec::from_iter((1u32..).zip(&self.rules).filter(|(_, rule)| rule.matches(start)));
        let mut backends = Vec::from_iter(
            all.iter().filter(|(name, _)| start.pinned.is_none_or(|it| it == *name)),
        );
        if let Some((_, first)) = rules.first() {
            backends.sort_by_key(|(name, _)| first.backends.iter().position(|it| it == name));
        }
        let allowed = backends.into_iter().filter_map(|&(name, is_paid)| {
            let cause = match rules.iter().find(|(_, rule)| !lists(&rule.backends, name)) {
                Some((number, _)) => format!("routing rule {number} leaves it out"),
                None if start.pinned.is_some()
                    || !rules.is_empty()
                    || is_default(name, is_paid) =>
                {
                    return Some(name);
                }
                None => "it is not in `routing.order`".to_owned(),
            };
            placement.note(name, Verdict::Excluded, cause);
            None
        });
        allowed.collect()
    }
}

fn lists(names: &[String], name: &str) -> bool {
    names.iter().any(|listed| listed == name)
}

impl Rule {
    fn matches(&self, RoutingQuery { images, experiment, key, .. }: &RoutingQuery) -> bool {
        let admits = |patterns: &[String], text: Option<&str>| {
            patterns.is_empty()
                || text.is_some_and(|text| patterns.iter().any(|it| glob(it.trim(), text)))
        };
        let names_image = |pattern: &str| {
            images
                .iter()
                .any(|image| glob(pattern, image) || glob(&in_full(pattern), &in_full(image)))
        };
        (self.images.is_empty() || self.images.iter().any(|pattern| names_image(pattern.trim())))
            && admits(&self.experiments, *experiment)
            && admits(&self.keys, *key)
    }
}
