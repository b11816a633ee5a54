//! Which backends a start may use, and in which order: the `[routing]` table.

use std::{sync::Arc, time::Duration};

use sandgate_backends::{Launch, Source};
use sandgate_model::{Keeps, Placement, Rate, Resources, Verdict, glob};
use serde::Deserialize;

use crate::{
    Control, Error, Result, Site, StartRequest, deadline::pause_keeping, images::in_full,
    pools::Shelf,
};

/// A backend that takes longer to say whether it has an image keeps its rank.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Routing {
    policy: Policy,
    /// The backends for a start that is not pinned and matches no rule.
    pub order: Vec<String>,
    rules: Vec<Rule>,
}

#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Policy {
    #[default]
    Ordered,
    Cheapest,
    Fastest,
}

/// Keeps the starts that match all of its lists to `backends`. An empty list matches every start.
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

/// A backend that can serve a start, with what it would give and charge.
#[derive(Clone)]
pub(crate) struct Candidate {
    pub(crate) site: Arc<Site>,
    pub(crate) resources: Resources,
    pub(crate) rate: Rate,
    /// Where a pool keeps such machines.
    pub(crate) pool: Option<Arc<Shelf>>,
    /// What to tell of it if it is chosen.
    pub(crate) why: String,
}

impl Candidate {
    pub(crate) fn new(site: &Arc<Site>, resources: Resources, why: &str) -> Self {
        let why = why.to_owned();
        Self { site: site.clone(), rate: site.price.rate(&resources), resources, pool: None, why }
    }
}

impl Routing {
    /// Every backend that it names.
    pub fn backends(&self) -> impl Iterator<Item = &String> {
        self.order.iter().chain(self.rules.iter().flat_map(|rule| &rule.backends))
    }

    fn by_default<'a>(&self, sites: &'a [Arc<Site>]) -> Vec<&'a Arc<Site>> {
        let listed = Vec::from_iter(sites.iter().filter(|site| self.order.contains(&site.name)));
        if !listed.is_empty() {
            return listed;
        }
        let all_paid = sites.iter().all(|site| site.paid);
        sites.iter().filter(|site| all_paid || !site.paid).collect()
    }
}

impl Rule {
    fn matches(&self, images: &[&str], experiment: Option<&str>, key: Option<&str>) -> bool {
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
            && admits(&self.experiments, experiment)
            && admits(&self.keys, key)
    }
}

impl Control {
    /// Best first, and never none. Notes in `placement` why the others are left out.
    pub(crate) async fn candidates(
        &self,
        request: &StartRequest,
        pinned: Option<&str>,
        image: &str,
        launch: &Launch,
        placement: &mut Placement,
    ) -> Result<Vec<Candidate>> {
        let why = match (pinned, self.routing.policy) {
            (Some(_), _) => "the start is pinned to it",
            (None, Policy::Ordered) => "the first in order that could take it",
            (None, Policy::Cheapest) => "the cheapest that could take it",
            (None, Policy::Fastest) => "the fastest of late that could take it",
        };
        let mut candidates = Vec::new();
        for site in self.allowed(request, pinned, image, launch, placement)? {
            let least = if request.pause_keeps_processes { Keeps::Processes } else { Keeps::Files };
            if request.terms.pause_at_deadline && site.capabilities.pause < Some(least) {
                placement.note(
                    &site.name,
                    Verdict::Unable,
                    format_args!("it cannot {}", pause_keeping(least)),
                );
                continue;
            }
            match site.backend.allocate(launch) {
                Ok(resources) => {
                    let pool = self.pools.serving(site, launch, &resources);
                    let mut candidate = Candidate { pool, ..Candidate::new(site, resources, why) };
                    if self.pools.have_image(site, launch) {
                        candidate.why += match candidate.pool {
                            Some(_) => "; its pool was empty",
                            None => "; its pool of this image differs in size, network or login",
                        };
                    }
                    candidates.push(candidate);
                }
                Err(refusal) => placement.note(&site.name, Verdict::Unable, refusal),
            }
        }
        if candidates.is_empty() {
            let causes =
                placement.route.iter().map(|it| format!("backend `{}`: {}", it.backend, it.detail));
            return Err(Error::Invalid(Vec::from_iter(causes).join("; ")));
        }
        match self.routing.policy {
            Policy::Ordered => {}
            Policy::Cheapest => candidates.sort_by_key(|it| it.rate),
            // One that has not been measured lately comes first, which is how it gets measured.
            Policy::Fastest => {
                candidates.sort_by_cached_key(|it| (it.pool.is_none(), it.site.start_time()))
            }
        }
        prefer_ready(&mut candidates, launch, placement).await;
        Ok(candidates)
    }

    fn allowed(
        &self,
        request: &StartRequest,
        pinned: Option<&str>,
        image: &str,
        launch: &Launch,
        placement: &mut Placement,
    ) -> Result<Vec<&Arc<Site>>> {
        let mut images = vec![image];
        images.extend(request.image_name.as_deref());
        if let Source::Image(resolved) = &launch.source {
            images.push(&resolved.reference);
        }
        let (experiment, key) = (request.tags.experiment.as_deref(), launch.owner.as_deref());
        let rules = (1..).zip(&self.routing.rules);
        let rules =
            Vec::from_iter(rules.filter(|(_, rule)| rule.matches(&images, experiment, key)));

        let mut allowed = match (pinned, rules.first()) {
            (Some(name), _) => vec![self.site(name)?],
            (None, Some((_, rule))) => {
                let mut sites = Vec::from_iter(&self.sites);
                sites.sort_by_key(|site| rule.backends.iter().position(|name| *name == site.name));
                sites
            }
            (None, None) => {
                let sites = self.routing.by_default(&self.sites);
                for other in
                    self.sites.iter().filter(|site| sites.iter().all(|it| it.name != site.name))
                {
                    placement.note(&other.name, Verdict::Excluded, "it is not in `routing.order`");
                }
                sites
            }
        };
        allowed.retain(|site| {
            let against = rules.iter().find(|(_, rule)| !rule.backends.contains(&site.name));
            let note = |(number, _): &(u32, _)| {
                placement.note(
                    &site.name,
                    Verdict::Excluded,
                    format_args!("routing rule {number} leaves it out"),
                );
            };
            against.map(note).is_none()
        });
        Ok(allowed)
    }
}

/// Moves the backends that must build the image behind the first that need not. The ones after that
/// are not asked, so a start that stays on the first backend waits for no other.
async fn prefer_ready(candidates: &mut [Candidate], launch: &Launch, placement: &mut Placement) {
    if candidates.len() < 2 {
        return;
    }
    for ready in 0..candidates.len() {
        let must_build = candidates[ready].site.backend.must_build(launch);
        if tokio::time::timeout(LOOKUP_TIMEOUT, must_build).await != Ok(true) {
            for passed in &candidates[..ready] {
                placement.note(
                    &passed.site.name,
                    Verdict::MustBuild,
                    "it would have to build the image",
                );
            }
            return candidates[..=ready].rotate_right(1);
        }
    }
}
