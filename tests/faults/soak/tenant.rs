//! A client that uses one sandbox after another, and keeps its own books.

use std::{
    collections::BTreeMap,
    path::PathBuf,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use rand::{RngExt, SeedableRng, rngs::StdRng};
use reqwest::{Method, RequestBuilder};
use sandgate_harness::{Client, Reply, Value, json};
use tokio::time::{Instant, sleep, timeout};

use crate::kill_agent;

/// For the ledger's rounding, and the coarse clock of file times.
const SLACK_S: f64 = 0.05;

pub(super) struct World {
    pub replicas: [Client; 2],
    /// Backends and their images.
    pub places: Vec<(&'static str, String)>,
    pub machines: PathBuf,
    pub mean_life: Duration,
    pub ends_at: Instant,
    pub an_agent_is_to_die: AtomicBool,
    pub tally: Mutex<Tally>,
}

#[derive(Default)]
pub(super) struct Tally {
    pub counts: BTreeMap<&'static str, u64>,
    pub broken_promises: Vec<String>,
    /// By backend.
    seconds: BTreeMap<&'static str, f64>,
    usd_per_hour: BTreeMap<&'static str, f64>,
}

impl Tally {
    pub(super) fn usd(&self) -> f64 {
        self.seconds.iter().map(|(backend, time)| time / 3600.0 * self.usd_per_hour[backend]).sum()
    }
}

pub(super) struct Tenant {
    world: Arc<World>,
    random: StdRng,
    /// Kept apart, so that the number of retries does not change the work.
    route: StdRng,
}

/// A call took effect at some time between these two.
#[derive(Clone, Copy)]
pub(super) struct Window {
    sent: Instant,
    answered: Instant,
}

/// Seconds that a sandbox ran.
#[derive(Debug, Default)]
struct Books {
    least: f64,
    most: f64,
    /// From asking for it to run until asking for it to stop, since starting is billed too.
    counted: f64,
}

impl Books {
    fn add(&mut self, on: Window, off: Window) {
        self.least += (off.sent - on.answered).as_secs_f64();
        self.counted += (off.sent - on.sent).as_secs_f64();
        self.most += (off.answered - on.sent).as_secs_f64();
    }
}

type Checked<T = ()> = Result<T, String>;

fn demand(holds: bool, what: &str, seen: &impl std::fmt::Debug) -> Checked {
    holds.then_some(()).ok_or_else(|| format!("{what}: {seen:?}"))
}

async fn answer(request: RequestBuilder) -> reqwest::Result<Reply> {
    let response = request.send().await?;
    let (status, headers) = (response.status().as_u16(), response.headers().clone());
    Ok(Reply { status, headers, bytes: response.bytes().await?.into() })
}

impl Tenant {
    pub(super) fn new(world: Arc<World>, seed: u64) -> Self {
        Self { world, random: StdRng::seed_from_u64(seed), route: StdRng::seed_from_u64(!seed) }
    }

    pub(super) async fn work(mut self) {
        sleep(self.world.mean_life.mul_f64(self.random.random_range(0.0..0.5))).await;
        while Instant::now() < self.world.ends_at {
            if let Err(broken) = self.use_a_sandbox().await {
                self.world.tally.lock().unwrap().broken_promises.push(broken);
            }
        }
    }

    pub(super) fn count(&self, what: &'static str) {
        *self.world.tally.lock().unwrap().counts.entry(what).or_default() += 1;
    }

    fn count_time(&self, backend: &'static str, seconds: f64) {
        *self.world.tally.lock().unwrap().seconds.entry(backend).or_default() += seconds;
    }

    /// Sends it to one replica or the other, with one idempotency key, until there is a final answer.
    pub(super) async fn call(
        &mut self,
        method: Method,
        path: &str,
        body: Value,
    ) -> (Reply, Window) {
        let (key, sent) = (self.random.random::<u64>(), Instant::now());
        // A pause that landed late would undo the resume after it.
        let may_hang_up = !path.ends_with("/pause") && !path.ends_with("/resume");
        loop {
            let replica = &self.world.replicas[self.route.random_range(0..2)];
            let request = replica.request(method.clone(), path).header("Idempotency-Key", key);
            let patience = match may_hang_up && self.route.random_ratio(1, 20) {
                true => Duration::from_micros(self.route.random_range(0..20_000)),
                false => Duration::MAX,
            };
            match timeout(patience, answer(request.json(&body))).await {
                Ok(Ok(reply)) if reply.json()["retryable"] != true => {
                    return (reply, Window { sent, answered: Instant::now() });
                }
                Ok(_) => self.count("retries"),
                Err(_) => self.count("hang-ups"),
            }
            assert!(sent.elapsed() < Duration::from_secs(180), "{path} got no final answer");
            sleep(Duration::from_millis(50)).await;
        }
    }

    async fn use_a_sandbox(&mut self) -> Checked {
        let (backend, image) =
            self.world.places[self.random.random_range(0..self.world.places.len())].clone();
        let start = json!({"backend": backend, "image": image, "cpus": 0.1, "memory": "256Mi", "experiment": "honest"});
        let (started, mut on) = self.call(Method::POST, "/v1/sandboxes", start).await;
        if started.json()["code"] == "start_failed" {
            self.count("failed starts");
            self.count_time(backend, (on.answered - on.sent).as_secs_f64());
            return Ok(());
        }
        demand(started.status < 300, "a start", &started)?;
        let id = started.json()["id"].as_str().unwrap().to_owned();
        let (path, mut books) = (format!("/v1/sandboxes/{id}"), Books::default());

        let lived = self.live(&path, &mut on, &mut books).await;
        let mut killed_at = None;
        if lived.is_ok() && self.world.an_agent_is_to_die.swap(false, Relaxed) {
            killed_at = self.lose_agent(backend, &id, &path).await?;
        }
        let (stopped, mut off) = self.call(Method::DELETE, &path, Value::Null).await;
        lived.map_err(|broken| format!("{backend} {id}: {broken}"))?;
        off.sent = killed_at.unwrap_or(off.sent);
        books.add(on, off);

        demand(stopped.status == 200, "a stop", &stopped)?;
        let figure = |name| stopped.json()[name].as_f64().unwrap();
        let fair = (books.least - SLACK_S..books.most + SLACK_S).contains(&figure("billed_s"));
        demand(fair, "a bill", &(&books, &stopped))?;
        self.count("sandboxes");
        self.count_time(backend, books.counted);
        self.world.tally.lock().unwrap().usd_per_hour.insert(backend, figure("usd_per_hour"));
        Ok(())
    }

    /// Each command adds its number to a file, which in the end shows how often it ran.
    async fn live(&mut self, path: &str, on: &mut Window, books: &mut Books) -> Checked {
        let (exec, mut answered) = (format!("{path}/exec"), Vec::new());
        for number in 0..self.random.random_range(8..24) {
            // It prints its number only if it gets some memory, disk and processes.
            let work =
                "dd if=/dev/zero bs=2M count=1 2>/dev/null | head -c 256K >/tmp/data && sleep 0.05";
            let command = format!("echo {number} >>/tmp/ran && {work} && echo {number}; (exit 7)");
            let session = self.random.random_bool(0.5).then_some("main");
            let body = json!({"command": command, "session": session});
            let (reply, _) = self.call(Method::POST, &exec, body).await;
            let result = reply.json();
            if result["code"] == "outcome_unknown" {
                self.count("unknown outcomes");
            } else if result["code"] == "machine_shortage" {
                self.count("withheld results");
            } else {
                let is_its_own =
                    result["exit_code"] == 7 && result["stdout"] == format!("{number}\n");
                demand(is_its_own, "a command", &reply)?;
                self.count("commands");
                answered.push(number);
            }
            if Instant::now() > self.world.ends_at {
                break;
            }
            sleep(self.world.mean_life.mul_f64(self.random.random_range(0.0..0.125))).await;
            if self.random.random_ratio(1, 40) {
                self.pause_and_resume(path, on, books).await?;
            }
        }
        let (file, _) =
            self.call(Method::GET, &format!("{path}/files?path=/tmp/ran"), Value::Null).await;
        demand(file.status == 200, "a read", &file)?;
        let mut ran = Vec::from_iter(file.text().lines().map(|line| line.parse::<u32>().unwrap()));
        ran.sort();
        let once = ran.is_sorted_by(|a, b| a < b) && answered.iter().all(|it| ran.contains(it));
        demand(once, "what ran", &ran)
    }

    async fn pause_and_resume(
        &mut self,
        path: &str,
        on: &mut Window,
        books: &mut Books,
    ) -> Checked {
        let (paused, off) = self.call(Method::POST, &format!("{path}/pause"), json!({})).await;
        if paused.json()["code"] == "unsupported" {
            return Ok(());
        }
        demand(paused.status == 200, "a pause", &paused)?;
        books.add(*on, off);
        sleep(Duration::from_secs(1)).await;
        let sent = Instant::now();
        loop {
            let (resumed, window) =
                self.call(Method::POST, &format!("{path}/resume"), json!({})).await;
            // A resume whose gateway died goes back to being paused.
            if resumed.json()["code"] != "sandbox_paused" {
                *on = Window { sent, ..window };
                self.count("pauses");
                return demand(resumed.status == 200, "a resume", &resumed);
            }
        }
    }

    /// Says when the sandbox ended, if it did. Only on E2B does a command outrank its agent.
    async fn lose_agent(
        &mut self,
        backend: &str,
        id: &str,
        path: &str,
    ) -> Checked<Option<Instant>> {
        let (exec, now) = (format!("{path}/exec"), Instant::now());
        let (command, cause, ended_at) = match backend {
            "local" => {
                kill_agent(&self.world.machines.join(id));
                ("sleep 5", "backend_lost", Some(now))
            }
            "cloud" => ("kill -9 $PPID; sleep 5", "outcome_unknown", None),
            _ => return Ok(None),
        };
        let (reply, _) = self.call(Method::POST, &exec, json!({"command": command})).await;
        self.count("killed agents");
        let code = reply.json()["code"].take();
        demand(code == cause || code == "outcome_unknown", "a lost agent", &reply)
            .map(|()| ended_at)
    }
}
