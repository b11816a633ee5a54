//! The dialect of Alibaba's ROCK, as its Python and TypeScript SDKs speak it.
//!
//! Unknown fields are ignored and `null` means "left out", since the SDKs send plenty of both.

mod catalogue;
mod codec;
mod commit;
mod envelope;
mod envhub;
mod execute;
mod files;
mod gem;
mod interactive;
mod keep_alive;
mod lifecycle;
mod listing;
mod ports;
mod run;
mod sessions;
mod start;
mod statistics;
mod status;
mod text;
mod upload;

use serde::Deserialize;
use utoipa_axum::{router::OpenApiRouter, routes};

use self::envelope::{FailureFormat, operations};
pub(crate) use self::start::DEFAULT_SIZE;
use crate::App;

/// The `[rock]` table of the configuration.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct RockConfig {
    /// `X-Cluster` names from an earlier ROCK set-up. For these, the gateway chooses the backend.
    clusters: Vec<String>,
    /// An image whose `python3` has the `gem` package.
    gem_image: Option<String>,
}

pub(crate) fn routes() -> OpenApiRouter<App> {
    let lifecycle = OpenApiRouter::new()
        .routes(routes!(start::start_async))
        .routes(routes!(start::start))
        .routes(routes!(start::restart))
        .routes(routes!(start::restart_by_path))
        .routes(routes!(status::get_status))
        .routes(routes!(status::is_alive))
        .routes(routes!(statistics::get_statistics))
        .routes(routes!(listing::list))
        .routes(routes!(listing::batch))
        .routes(routes!(lifecycle::stop))
        .routes(routes!(lifecycle::delete))
        .routes(routes!(lifecycle::archive))
        .routes(routes!(commit::commit))
        .routes(routes!(commit::commit_status));
    let work = OpenApiRouter::new()
        .routes(routes!(execute::execute))
        .routes(routes!(sessions::create_session))
        .routes(routes!(run::run_in_session))
        .routes(routes!(sessions::close_session))
        .routes(routes!(files::write_file))
        .routes(routes!(upload::upload))
        .routes(routes!(upload::get_token));
    let reads = OpenApiRouter::new().routes(routes!(files::read_file));
    let sandbox = FailureFormat::Coded
        .apply(lifecycle)
        .merge(FailureFormat::Plain.apply(work))
        .merge(FailureFormat::WithStatus.apply(reads));

    let gem = OpenApiRouter::new()
        .routes(routes!(gem::gem_make))
        .routes(routes!(gem::gem_reset))
        .routes(routes!(gem::gem_step))
        .routes(routes!(gem::gem_list))
        .routes(routes!(gem::gem_close));
    let envhub = OpenApiRouter::new()
        .routes(routes!(envhub::register_env))
        .routes(routes!(envhub::get_env))
        .routes(routes!(envhub::list_envs))
        .routes(routes!(envhub::delete_env));

    OpenApiRouter::new()
        .nest("/apis/envs/sandbox/v1", tagged("ROCK", sandbox))
        .merge(tagged("ROCK", ports::routes()))
        .nest("/apis/v1/envs/gem", tagged("ROCK GEM", gem))
        .nest("/env", tagged("ROCK EnvHub", envhub))
}

/// Tags every operation, and prefixes its id so that it cannot clash with another dialect's.
fn tagged(tag: &str, mut routes: OpenApiRouter<App>) -> OpenApiRouter<App> {
    for operation in operations(&mut routes) {
        operation.tags = Some(vec![tag.to_owned()]);
        operation.operation_id = operation.operation_id.take().map(|id| format!("rock_{id}"));
    }
    routes
}
