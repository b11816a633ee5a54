//! Templates: names that a key gives to images and snapshots, each with a size and a login.

use std::sync::Arc;

use derive_new::new;
use sandgate_model::{
    Build, ByteSize, Contents, Image, Keeps, SandboxId, Template, TemplateName,
    scheduling::ImageAliases,
};
use sandgate_store::Store;

use super::snapshots::Snapshots;
use crate::{
    Error, Result,
    auth::Caller,
    lifecycle::Records,
    now,
    scheduler::{Origin, StartRequest},
    settings::Settings,
    tasks::Tasks,
};

const MAX_TAGS: usize = 32;

#[derive(new)]
#[new(visibility = "pub(crate)")]
pub struct Templates {
    store: Store,
    records: Arc<Records>,
    snapshots: Arc<Snapshots>,
    aliases: Arc<ImageAliases>,
    settings: Arc<Settings>,
    tasks: Tasks,
}

impl Templates {
    /// Puts a build on record. [`crate::Builds::begin`] then carries it out.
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
        let (sandbox, caller) = (self.records.get(caller, id).await?, caller.clone());
        let save = |this: Arc<Self>| async move {
            let snapshot = this.snapshots.take(&caller, &sandbox.id, least).await?.id;
            let name = name.unwrap_or(TemplateName { name: snapshot.to_string(), tag: None });
            let template = Template {
                login: sandbox.terms.login,
                saved_from: Some(sandbox.id),
                build: Build::Ready(Contents::Snapshot(snapshot)),
                ..Template::new(caller.key(), name, Vec::new(), now())
            };
            this.store.insert_template(&template).await?;
            this.drop_superseded(&caller, &template).await;
            Ok(template)
        };
        self.tasks.detach(self, save).await
    }

    /// The templates that were saved from sandboxes, newest first.
    pub async fn saved(&self, caller: &Caller) -> Result<Vec<Template>> {
        let mut templates = self.store.snapshot_templates(caller.key()).await?;
        templates.retain(|template| template.saved_from.is_some());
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
            self.delete_build(caller, build).await?;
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

    /// Frees the snapshots of earlier builds that no tag leads to any more.
    pub(super) async fn drop_superseded(&self, caller: &Caller, newest: &Template) {
        let dropped = async {
            for build in self.store.templates(caller.key(), &newest.name).await? {
                let hidden = build.tags.iter().all(|tag| newest.tags.contains(tag));
                if hidden && build.created_at < newest.created_at && build.snapshot().is_some() {
                    self.delete_build(caller, &build).await?;
                }
            }
            Result::Ok(())
        };
        if let Err(error) = dropped.await {
            tracing::warn!(template = newest.name, ?error, "an earlier build is left over");
        }
    }

    async fn delete_build(&self, caller: &Caller, build: &Template) -> Result<()> {
        match build.snapshot() {
            Some(snapshot) => self.snapshots.delete(caller, snapshot).await,
            None => Ok(self.store.delete_template(&build.id).await?),
        }
    }
}
