//! `images build`: sends a folder to the gateway, and prints the build's log.

use std::{
    collections::BTreeMap,
    env, fs,
    io::{self, ErrorKind, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context as _, Result, bail, ensure};
use futures::TryStreamExt;
use reqwest::{Body, Method, Response};
use sandgate_archive::{Packer, Walk};
use sandgate_dockerfile::{Context, Ignore};
use sandgate_link::blocking;
use serde::Serialize;
use serde_json::Value;
use tokio::io::AsyncBufReadExt;
use tokio_util::io::StreamReader;

use super::{Gateway, table};

#[derive(clap::Args, Serialize)]
pub(crate) struct Build {
    /// The context: the folder that COPY reads from
    #[serde(skip)]
    dir: PathBuf,
    /// The name to start it by
    #[arg(long = "tag", short = 't', value_name = "NAME")]
    name: String,
    /// `-` is standard input [default: DIR/Dockerfile]
    #[arg(long, short)]
    #[serde(skip)]
    file: Option<PathBuf>,
    /// A value for ARG; without `=`, that of the variable of this name
    #[arg(long, value_name = "K=V")]
    #[serde(skip)]
    build_arg: Vec<String>,
    /// The stage to build, if not the last
    #[arg(long, value_name = "STAGE")]
    target: Option<String>,
    /// Run the steps even if they are cached
    #[arg(long)]
    no_cache: bool,
    /// Ask the registry for newer base images
    #[arg(long)]
    #[serde(skip)]
    pull: bool,
    /// The backend on which the steps run
    #[arg(long)]
    backend: Option<String>,
    /// For each step's sandbox
    #[arg(long)]
    cpus: Option<f64>,
    /// Such as 8G
    #[arg(long)]
    memory: Option<String>,
    /// The experiment that the steps' cost is reported under
    #[arg(long)]
    #[serde(skip)]
    experiment: Option<String>,
    #[command(flatten)]
    #[serde(skip)]
    gateway: Gateway,
}

impl Build {
    pub(crate) async fn run(self) -> Result<()> {
        ensure!(self.dir.is_dir(), "{} is not a folder", self.dir.display());
        let usual = || {
            ["Dockerfile", "dockerfile"]
                .map(|name| self.dir.join(name))
                .into_iter()
                .find(|it| it.exists())
        };
        let file = self.file.clone().or_else(usual).unwrap_or_else(|| self.dir.join("Dockerfile"));
        let file = if file == Path::new("-") { "/dev/stdin".into() } else { file };
        let context = ContextFolder::open(self.dir.clone(), &file)?;
        let archive = blocking::payload(move |tar| context.pack(tar));

        let pair = |given: &String| match given.split_once('=') {
            Some((name, value)) => Some((name.to_owned(), value.to_owned())),
            None => Some((given.clone(), env::var(given).ok()?)),
        };
        let args =
            serde_json::to_string(&BTreeMap::from_iter(self.build_arg.iter().filter_map(pair)))?;
        let pull = if self.pull { "always" } else { "missing" };
        let more =
            [("build_args", &*args), ("dockerfile", Context::OUTSIDE_DOCKERFILE), ("pull", pull)];
        let mut request =
            self.gateway.request(Method::POST, &["images", "build"]).query(&self).query(&more);
        if let Some(experiment) = &self.experiment {
            request = request.header("x-experiment-id", experiment.as_bytes());
        }
        let (report, mut failure) = tokio::sync::mpsc::unbounded_channel();
        let archive = archive.inspect_err(move |error| drop(report.send(error.to_string())));
        let sent = self.gateway.send(request.body(Body::wrap_stream(archive))).await;
        if let Ok(cause) = failure.try_recv() {
            bail!("cannot read the context: {cause}");
        }
        self.follow(sent?).await
    }

    /// The log goes to standard error, and only the image's name to standard output.
    async fn follow(&self, response: Response) -> Result<()> {
        let mut lines =
            StreamReader::new(response.bytes_stream().map_err(io::Error::other)).lines();
        let mut event = String::new();
        while let Some(line) =
            lines.next_line().await.context("the connection to the gateway broke")?
        {
            if let Some(name) = line.strip_prefix("event: ") {
                event = name.into();
            }
            let Some(data) = line.strip_prefix("data: ") else { continue };
            let data: Value = serde_json::from_str(data)?;
            let text = |field| {
                table::printable(&data[field].as_str().unwrap_or_default().replace('\t', "    "))
            };
            match event.as_str() {
                "step" => eprintln!("{}", text("text")),
                "note" => eprintln!("    ({})", text("text")),
                "output" => eprintln!("    {}", text("text")),
                "built" if self.gateway.json => return table::print(&data, &[], true),
                "built" => return table::write_out(text("name") + "\n"),
                "error" => bail!("{}", text("detail")),
                _ => {}
            }
        }
        bail!("the gateway ended the log before the build had ended")
    }
}

struct ContextFolder {
    folder: PathBuf,
    dockerfile: Vec<u8>,
    ignore: Ignore,
}

impl ContextFolder {
    fn open(folder: PathBuf, dockerfile: &Path) -> Result<Self> {
        let cannot_read = |path: &Path| format!("cannot read {}", path.display());
        let own = PathBuf::from(format!("{}{}", dockerfile.display(), Ignore::FILE));
        let path = if own.exists() { own } else { folder.join(Ignore::FILE) };
        let patterns = match fs::read_to_string(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => String::new(),
            read => read.with_context(|| cannot_read(&path))?,
        };
        let ignore = Ignore::parse(&patterns).map_err(anyhow::Error::msg)?;
        Ok(Self {
            folder,
            dockerfile: fs::read(dockerfile).with_context(|| cannot_read(dockerfile))?,
            ignore,
        })
    }

    /// Leaves out what is ignored, and tells the gateway to ignore nothing more.
    fn pack(&self, output: &mut dyn Write) -> io::Result<()> {
        let mut packer = Packer::new(output);
        packer.add_text(Path::new(Context::OUTSIDE_DOCKERFILE), &self.dockerfile)?;
        packer.add_text(
            Path::new(&format!("{}{}", Context::OUTSIDE_DOCKERFILE, Ignore::FILE)),
            &[],
        )?;
        let is_skipped = |path: &Path| {
            let name = path.strip_prefix(&self.folder).unwrap_or(path);
            self.ignore.excludes(name) && !self.ignore.may_keep_some_of(name)
        };
        for found in Walk::whole(&self.folder)?.skipping(is_skipped) {
            let (path, metadata) = found?;
            let name = path.strip_prefix(&self.folder).map_err(io::Error::other)?;
            if !self.ignore.excludes(name) {
                packer.add(&path, name, &metadata)?;
            }
        }
        packer.finish()
    }
}
