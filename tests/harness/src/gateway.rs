//! A gateway process with a data folder and a database of its own.

use std::{
    env,
    fs::{self, File},
    io::{BufRead, BufReader},
    net::TcpListener,
    ops::Deref,
    path::PathBuf,
    process::{Child, Command, Stdio},
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use rustix::process::{Pid, Signal, kill_process};
use sqlx::{AnyConnection, AssertSqlSafe, Connection, Executor};
use tempfile::TempDir;

use crate::{Client, E2bStandIn, backend, block_on, database, eventually};

/// Lets the harness clean up, whichever keys a test has made.
const CLEANUP_KEY: &str = "the-harness-cleans-up-with-this";

/// Derefs to a [`Client`] without a key. When the last replica is dropped, it stops every sandbox and
/// fails the test if a machine or an open cost interval is left.
pub struct Gateway {
    client: Client,
    process: Child,
    builder: Builder,
    shared: Arc<Shared>,
    log_file: PathBuf,
}

/// What the replicas of a gateway have in common.
struct Shared {
    folder: Arc<TempDir>,
    database_url: String,
    /// Set if the database belongs to a gateway with another data folder. That gateway cleans up the
    /// sandboxes that are not on this node.
    is_added_node: bool,
}

#[derive(Clone)]
pub struct Builder {
    backends: String,
    config: String,
    pools: String,
    env: Vec<(String, String)>,
    setup: String,
    executable: PathBuf,
    postgres_server: Option<String>,
    /// Held so that the stand-in outlives the gateway, whose clean-up calls it.
    stand_in: Option<Arc<E2bStandIn>>,
}

impl Builder {
    /// Appends to the configuration file. Lines before the first table header belong to the backend `test`.
    pub fn config(self, toml: &str) -> Self {
        Self { config: format!("{}\n{toml}", self.config), ..self }
    }

    /// Replaces the backend that the environment chooses with these `[backends.*]` tables.
    pub fn backends(self, toml: &str) -> Self {
        Self { backends: toml.to_owned(), ..self }
    }

    /// Sets the `[[pools]]` tables. The clean-up removes them so that the pools do not refill.
    pub fn pools(self, toml: &str) -> Self {
        Self { pools: toml.to_owned(), ..self }
    }

    /// Adds an E2B backend after the others.
    pub fn e2b(self, name: &str, stand_in: &Arc<E2bStandIn>) -> Self {
        let backends =
            format!("{}\n[backends.{name}]\nkind = 'e2b'\n{}", self.backends, stand_in.settings());
        Self { backends, stand_in: Some(stand_in.clone()), ..self }.env("E2B_API_KEY", "any")
    }

    /// Sets an environment variable. Use it for flags too: each has a variable, and this overrides the harness's.
    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.env.push((name.to_owned(), value.to_owned()));
        self
    }

    /// Runs this bash script before the executable and before any earlier script, in a mount namespace of
    /// their own. `$scratch` is the folder that holds the configuration. It needs root.
    pub fn setup_script(self, script: &str) -> Self {
        Self { setup: format!("{script}\n{}", self.setup), ..self }
    }

    /// Runs this executable in place of the one under test.
    pub fn executable(self, path: impl Into<PathBuf>) -> Self {
        Self { executable: path.into(), ..self }
    }

    /// Uses SQLite even if the environment names a Postgres server.
    pub fn sqlite(self) -> Self {
        Self { postgres_server: None, ..self }
    }

    pub async fn start(mut self) -> Gateway {
        // Without URLs the backend would call the real E2B, so use the stand-in. `tools/live-e2b` gives URLs.
        if self.backends.contains("kind = \"e2b\"") && !self.backends.contains("api_url") {
            self = self.backends("").e2b("test", &E2bStandIn::start().await);
        }
        sqlx::any::install_default_drivers();
        let folder = scratch_folder();
        let database_url = match &self.postgres_server {
            Some(server) => database::create_on_postgres(server, "template1").await,
            None => database::sqlite_url(&folder.path().join("sandgate.db")),
        };
        self.start_on(Arc::new(Shared { folder, database_url, is_added_node: false }))
    }

    fn start_on(self, shared: Arc<Shared>) -> Gateway {
        let log_file = shared.folder.path().join(format!("{:08x}.log", rand::random::<u32>()));
        let (process, url) = self.serve(&shared, &log_file, &[]);
        Gateway { client: Client::new(&url), process, builder: self, shared, log_file }
    }

    fn command(&self, shared: &Shared) -> Command {
        let config = shared.folder.path().join(format!("{:08x}.toml", rand::random::<u32>()));
        let storage =
            env::var("SANDGATE_TEST_STORAGE").map(|it| format!("[storage]\nregistry = {it:?}"));
        let parts = [&self.backends, &self.config, &self.pools, &storage.unwrap_or_default()];
        fs::write(&config, parts.map(String::as_str).join("\n")).unwrap();
        let needs_secret = parts.iter().any(|part| part.contains("[storage]"));
        let mut command = Command::new(&self.executable);
        if !self.setup.is_empty() {
            let setup = &self.setup;
            let script =
                format!("scratch=$(dirname \"$SANDGATE_CONFIG\")\n{setup}\nexec \"$0\" \"$@\"");
            command = Command::new("unshare");
            command.args(["--mount", "bash", "-ec", &script]).arg(&self.executable);
        }
        command
            .env("SANDGATE_LISTEN", "127.0.0.1:0")
            .env("SANDGATE_CONFIG", config)
            .env("SANDGATE_DATA_DIR", shared.folder.path().join("data"))
            .env("SANDGATE_DATABASE_URL", &shared.database_url)
            .envs(needs_secret.then_some(("SANDGATE_TOKEN_SECRET", "one secret for all replicas")))
            .envs(self.env.clone());
        command
    }

    fn serve(&self, shared: &Shared, log_file: &PathBuf, env: &[(&str, &str)]) -> (Child, String) {
        let log = File::options().create(true).append(true).open(log_file).unwrap();
        let mut command = self.command(shared);
        command
            .arg("serve")
            .envs(env.iter().copied())
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(log);
        let mut process = command.spawn().unwrap();
        let mut first_line = String::new();
        BufReader::new(process.stdout.as_mut().unwrap()).read_line(&mut first_line).unwrap();
        let Some(url) = first_line.trim().strip_prefix("sandgate listens on ") else {
            panic!(
                "it did not start ({:?}): {}",
                process.wait(),
                fs::read_to_string(log_file).unwrap()
            );
        };
        (process, url.replace("0.0.0.0", "127.0.0.1"))
    }
}

impl Gateway {
    pub fn builder() -> Builder {
        let settings = env::var("SANDGATE_TEST_BACKEND_SETTINGS").unwrap_or_default();
        let backends = format!("[backends.test]\nkind = {:?}\n{settings}", backend());
        Builder {
            backends,
            config: String::new(),
            pools: String::new(),
            env: Vec::new(),
            setup: String::new(),
            executable: crate::executable(),
            postgres_server: database::postgres_server(),
            stand_in: None,
        }
    }

    pub async fn start() -> Self {
        Self::builder().start().await
    }

    /// Starts another gateway process on the same database and data folder.
    pub fn replica(&self) -> Self {
        self.replica_with(|builder| builder)
    }

    pub fn replica_with(&self, change: impl FnOnce(Builder) -> Builder) -> Self {
        change(self.builder.clone()).start_on(self.shared.clone())
    }

    /// Starts a gateway on the same database with a data folder of its own. Drop it before this gateway.
    pub fn another_node(&self) -> Self {
        let (folder, database_url) = (scratch_folder(), self.database_url().to_owned());
        self.builder.clone().start_on(Arc::new(Shared {
            folder,
            database_url,
            is_added_node: true,
        }))
    }

    /// Starts a gateway with the same configuration and data folder on another database.
    pub fn on_database(&self, url: &str) -> Self {
        let (folder, database_url) = (self.shared.folder.clone(), url.to_owned());
        self.builder.clone().start_on(Arc::new(Shared {
            folder,
            database_url,
            is_added_node: false,
        }))
    }

    /// Kills the gateway, copies its database and starts the gateway again. Returns the copy's URL.
    pub async fn copy_database(&mut self) -> String {
        self.kill();
        let url = database::copy(self.database_url()).await;
        self.restart();
        url
    }

    /// A scratch folder, which holds the data folder.
    pub fn folder(&self) -> PathBuf {
        self.shared.folder.path().to_owned()
    }

    pub fn data_dir(&self) -> PathBuf {
        let chosen = self.builder.env.iter().rfind(|(name, _)| name == "SANDGATE_DATA_DIR");
        chosen.map_or_else(|| self.folder().join("data"), |(_, folder)| folder.into())
    }

    /// The ids of the machines that local backends have in the data folder.
    pub fn local_machines(&self) -> Vec<String> {
        let backends = fs::read_dir(self.data_dir().join("local/sandboxes")).unwrap();
        let machines = backends.flat_map(|backend| fs::read_dir(backend.unwrap().path()).unwrap());
        machines.map(|machine| machine.unwrap().file_name().into_string().unwrap()).collect()
    }

    pub fn database_url(&self) -> &str {
        &self.shared.database_url
    }

    pub async fn database(&self) -> AnyConnection {
        AnyConnection::connect(self.database_url()).await.unwrap()
    }

    /// Runs SQL statements on the gateway's database.
    pub async fn execute(&self, sql: &str) {
        self.database().await.execute(AssertSqlSafe(sql)).await.unwrap();
    }

    /// Runs a query that returns a single integer.
    pub async fn count(&self, query: &str) -> i64 {
        sqlx::query_scalar(AssertSqlSafe(query))
            .fetch_one(&mut self.database().await)
            .await
            .unwrap()
    }

    /// The stand-in that the gateway's E2B backend calls, if there is one.
    pub fn e2b_stand_in(&self) -> Option<&E2bStandIn> {
        self.builder.stand_in.as_deref()
    }

    pub fn pid(&self) -> u32 {
        self.process.id()
    }

    pub fn log(&self) -> String {
        fs::read_to_string(&self.log_file).unwrap()
    }

    /// The executable, set up for this gateway's configuration, data folder and database.
    pub fn cli(&self, arguments: &[&str]) -> Command {
        let mut command = self.builder.command(&self.shared);
        command.args(arguments);
        command
    }

    /// Makes a key, and waits until the gateway knows it. `arguments` follow `keys create`.
    pub async fn key(&self, arguments: &[&str]) -> String {
        let made = self.cli(&["keys", "create"]).args(arguments).output().unwrap();
        assert!(made.status.success(), "{made:?}");
        let key = String::from_utf8(made.stdout).unwrap().trim().to_owned();
        let accepts = async |client: &Client| client.get("/v1/backends").await.status == 200;
        eventually("the key works", async || {
            !accepts(self).await && accepts(&self.with_key(&key)).await
        })
        .await;
        key
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.process), signal).unwrap();
    }

    pub fn wait(&mut self) -> std::process::ExitStatus {
        self.process.wait().unwrap()
    }

    /// Sends `SIGKILL` and waits for the process to exit.
    pub fn kill(&mut self) {
        self.process.kill().unwrap();
        self.wait();
    }

    /// Kills the gateway if it is running, and starts it again at the same address.
    pub fn restart(&mut self) {
        self.restart_with(|builder| builder);
    }

    pub fn restart_with(&mut self, change: impl FnOnce(Builder) -> Builder) {
        self.kill();
        self.builder = change(self.builder.clone());
        let address = self.url.trim_start_matches("http://");
        await_free_port(address);
        let listen = [("SANDGATE_LISTEN", address)];
        self.process = self.builder.serve(&self.shared, &self.log_file, &listen).0;
    }

    /// Stops every sandbox. Returns how many still have a machine or an open cost interval.
    async fn stop_sandboxes(&mut self) -> i64 {
        let mut query = "SELECT id FROM sandboxes WHERE (check_at IS NOT NULL
                         OR id IN (SELECT sandbox_id FROM cost_intervals WHERE ended_at IS NULL))"
            .to_owned();
        if self.shared.is_added_node {
            let node = fs::read_to_string(self.data_dir().join("node")).unwrap();
            query += &format!(" AND node = '{}'", node.trim());
        }
        let mut database = self.database().await;
        let mut left = async || {
            let ids = sqlx::query_scalar::<_, String>(AssertSqlSafe(query.clone()));
            ids.fetch_all(&mut database).await.unwrap()
        };
        // Use a new client, since the test's connections belong to a runtime that is now blocked.
        let mut client = Client::new(&self.url);
        let exited = self.process.try_wait().unwrap().is_some();
        let had_pools = !std::mem::take(&mut self.builder.pools).is_empty();
        if exited || had_pools || client.get("/v1/backends").await.status != 200 {
            self.kill();
            let url;
            (self.process, url) = self.builder.serve(
                &self.shared,
                &self.log_file,
                &[("SANDGATE_ADMIN_KEY", CLEANUP_KEY)],
            );
            client = Client::new(&url).with_key(CLEANUP_KEY);
        }
        let stop = async |id: String| client.delete(&format!("/v1/sandboxes/{id}")).await;
        futures::future::join_all(left().await.into_iter().map(stop)).await;
        // A background job removes sandboxes that had just ended, or whose gateway was killed.
        for _ in 0..600 {
            if left().await.is_empty() {
                break;
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        left().await.len() as i64
    }
}

impl Deref for Gateway {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

impl Drop for Gateway {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("--- the gateway's log ---\n{}", self.log());
        }
        let last_replica = Arc::strong_count(&self.shared) == 1;
        let left = if last_replica { block_on(self.stop_sandboxes()) } else { 0 };
        self.kill();
        assert!(
            left == 0 || thread::panicking(),
            "{left} sandboxes could not be removed:\n{}",
            self.log()
        );
    }
}

/// While a gateway is down, the kernel may give its port to another test's outgoing connection.
fn await_free_port(address: &str) {
    let deadline = Instant::now() + Duration::from_secs(90);
    while TcpListener::bind(address).is_err() && Instant::now() < deadline {
        thread::sleep(Duration::from_millis(100));
    }
}

fn scratch_folder() -> Arc<TempDir> {
    Arc::new(TempDir::with_prefix("sandgate-").unwrap())
}
