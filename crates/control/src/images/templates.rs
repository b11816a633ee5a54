//! Templates: names that a key gives to images and snapshots, each with a size and a login.

use std::{collections::HashMap, sync::Arc, time::Duration};

use derive_new::new;
use sandgate_model::{
    Build, ByteSize, Contents, Image, Keeps, SandboxId, Snapshot, Template, TemplateName,
    scheduling::ImageAliases,
};
use sandgate_store::Store;

use super::snapshots::{Snapshots, expired};
use crate::{
    Error, Result,
    auth::Caller,
    lifecycle::Records,
    now,
    scheduler::{Origin, StartRequest},
    settings::Settings,
};

const MAX_TAGS: usize = 32;
/// How long a superseded build stays on record, so that its caller's next poll finds it.
const POLLED_FOR: Duration = Duration::from_secs(60);
/// How long a superseded build's snapshot stays, for the starts that have already looked it up.
const STARTED_FOR: Duration = Duration::from_secs(600);
/// How long a failed build stays on record, and its log.
const FAILURE_KEPT_FOR: Duration = Duration::from_secs(3600);
/// A build that never began, or whose gateway died, is forgotten this long after it was added.
const UNFINISHED_KEPT_FOR: Duration = Duration::from_secs(24 * 3600);

#[derive(new)]
#[new(visibility = "pub(crate)")]
pub struct Templates {
    store: Store,
    records: Arc<Records>,
    snapshots: Arc<Snapshots>,
    aliases: Arc<ImageAliases>,
    settings: Arc<Settings>,
}

impl Templates {
    /// Puts a build on record. [`crate::TemplateBuilds::begin`] then carries it out.
    pub async fn add(
        &self,
        caller: &Caller,
        name: TemplateName,
        more_tags: Vec<String>,
        cpus: Option<f64>,
        memory: Option<ByteSize>,
    ) -> Result<Template> {
        if more_tags.len() > MAX_TAGS {
            return Err(Error::invalid("tags", format_args!("at most {MAX_TAGS}")));
        }
        for tag in &more_tags {
            let whole = format!("{}:{tag}", name.name).parse::<TemplateName>();
            whole.map_err(|cause| Error::invalid("tags", cause))?;
        }
        StartRequest { cpus, memory, ..StartRequest::default() }.spec(None, &self.settings)?;
        let template =
            Template { cpus, memory, ..Template::new(caller.key(), name, more_tags, now()) };
        self.store.insert_template(&template).await?;
        Ok(template)
    }

    /// Takes a snapshot, as a template that is ready. Without a name it is called by the snapshot's id.
    pub async fn save(
        self: &Arc<Self>,
        caller: &Caller,
        id: &SandboxId,
        name: Option<TemplateName>,
        least: Keeps,
    ) -> Result<Template> {
        let (sandbox, this, key) =
            (self.records.get(caller, id).await?, self.clone(), caller.key().map(String::from));
        let keep = move |snapshot: Snapshot| async move {
            let name = name.unwrap_or(TemplateName { name: snapshot.id.to_string(), tag: None });
            let template = Template {
                login: sandbox.terms.login,
                saved_from: Some(sandbox.id),
                build: Build::Ready(Contents::Snapshot(snapshot.id)),
                ..Template::new(key.as_deref(), name, Vec::new(), now())
            };
            this.insert_ready(&template).await.map(|()| template)
        };
        self.snapshots.take_and(caller, id, least, keep).await
    }

    pub(super) async fn insert_ready(&self, template: &Template) -> Result<()> {
        self.store.insert_template(template).await?.then_some(()).ok_or_else(expired)?;
        self.drop_superseded_by(template).await;
        Ok(())
    }

    /// The templates that were saved from sandboxes, newest first.
    pub async fn saved(&self, caller: &Caller) -> Result<Vec<Template>> {
        let mut templates = self.store.all_templates(caller.key()).await?;
        templates.retain(|it| it.saved_from.is_some() && it.owner.as_deref() == caller.key());
        Ok(templates)
    }

    /// Every build with this name, and this tag if there is one, newest first.
    pub async fn named(&self, caller: &Caller, name: &TemplateName) -> Result<Vec<Template>> {
        let mut builds = self.store.templates(caller.key(), &name.name).await?;
        builds.retain(|build| name.tag.as_ref().is_none_or(|tag| build.tags.contains(tag)));
        Ok(builds)
    }

    /// Sandboxes that were started from it are unharmed.
    pub async fn delete(&self, caller: &Caller, name: &TemplateName) -> Result<()> {
        let builds = self.named(caller, name).await?;
        builds.first().ok_or_else(|| Error::not_found("template", name))?;
        for build in &builds {
            self.delete_build(build).await?;
        }
        Ok(())
    }

    /// A start from the caller's template of this name, or else from the operator's image alias.
    /// A name is never tried in a registry: there, a mistyped name could be a stranger's image.
    pub async fn start_request(&self, caller: &Caller, name: &str) -> Result<StartRequest> {
        let (name, mut request) = (name.trim(), StartRequest::default());
        let found = match name.parse::<TemplateName>() {
            Ok(wanted) => self.ready_template(caller, &wanted).await?,
            Err(_) => None,
        };
        let contents = match found {
            Some((template, contents)) => {
                (request.cpus, request.memory) = (template.cpus, template.memory);
                (request.terms.login, request.image_name) = (template.login, Some(template.name));
                contents
            }
            None if self.aliases.has_alias(name) => Contents::Image(name.to_owned()),
            None => return Err(Error::not_found("template", name)),
        };
        request.origin = match contents {
            Contents::Image(reference) => Origin::Image(Image { reference, ..Image::default() }),
            Contents::Snapshot(id) => Origin::Snapshot(id),
        };
        Ok(request)
    }

    async fn ready_template(
        &self,
        caller: &Caller,
        name: &TemplateName,
    ) -> Result<Option<(Template, Contents)>> {
        let tagged = TemplateName { tag: Some(name.tag_or_default().into()), ..name.clone() };
        let builds = self.named(caller, &tagged).await?;
        Ok(builds.into_iter().find_map(|template| match template.build.clone() {
            Build::Ready(contents) => Some((template, contents)),
            _ => None,
        }))
    }

    /// Drops the earlier builds that no tag leads to any more. What fails here is left to [`Self::tidy`].
    pub(super) async fn drop_superseded_by(&self, newest: &Template) {
        let dropped = async {
            self.drop_unneeded(&self.store.templates(newest.owner.as_deref(), &newest.name).await?)
                .await
        };
        if let Err(error) = dropped.await {
            tracing::warn!(template = newest.name, ?error, "an earlier build is left over");
        }
    }

    pub(crate) async fn tidy(self: Arc<Self>) -> Result<()> {
        let mut by_name = HashMap::<_, Vec<_>>::new();
        for build in self.store.all_templates(None).await? {
            by_name.entry((build.owner.clone(), build.name.clone())).or_default().push(build);
        }
        for builds in by_name.values() {
            self.drop_unneeded(builds).await?;
        }
        Ok(self.store.erase_build_logs(now() - FAILURE_KEPT_FOR).await?)
    }

    /// `builds` are all that have one owner and name.
    async fn drop_unneeded(&self, builds: &[Template]) -> Result<()> {
        for build in builds {
            let ended_before = |time| build.finished_at.map(|at| at + time < now());
            let is_unneeded = match build.build {
                Build::Ready(_) => {
                    ended_before(POLLED_FOR) != Some(false)
                        && builds.iter().any(|it| build.is_superseded_by(it))
                }
                Build::Failed(_) => ended_before(FAILURE_KEPT_FOR) == Some(true),
                Build::Running { lease } if lease > now() => false,
                _ => build.created_at + UNFINISHED_KEPT_FOR < now(),
            };
            match build.saved_from {
                _ if !is_unneeded => {}
                Some(_) => self.delete_build(build).await?,
                None => drop(self.store.delete_template(build, Some(now() + STARTED_FOR)).await?),
            }
        }
        Ok(())
    }

    /// Also removes the build's snapshot, unless another template names it.
    pub(super) async fn delete_build(&self, build: &Template) -> Result<()> {
        match (self.store.delete_template(build, None).await?, build.snapshot()) {
            (true, Some(snapshot)) => self.snapshots.discard(snapshot).await,
            _ => Ok(()),
        }
    }
}
