//! Fills a database with 30 days of made-up use, for `bench/reports.py`: 100 operations for each sandbox,
//! written as a gateway writes them. It prints the exact percentiles of each operation, in milliseconds.
//! Three sandboxes in ten come from a pool, whose own sandboxes are extra, and two in ten pause up to three times.
//!
//!     fill_month DATABASE_URL SANDBOXES

use std::{collections::BTreeMap, env, error::Error, sync::Arc, time::Duration};

use futures::future::try_join_all;
use jiff::Timestamp;
use rand::{RngExt, SeedableRng, rngs::SmallRng};
use sandgate_model::{
    ByteSize, Phase, Placement, Price, Resources, Sandbox, SandboxId, Spec, Start,
    lifecycle::{self, Event, Limits, Report},
};
use sandgate_store::{Batch, Operation, Series, Store, StoreError};

const MONTH: Duration = Duration::from_secs(30 * 24 * 3600);
const BACKENDS: [&str; 3] = ["local", "cluster", "e2b"];
/// The operations, with their usual durations in milliseconds.
const KINDS: [(&str, f64); 5] = [
    ("execute", 40.0),
    ("run_in_session", 120.0),
    ("read_file", 0.5),
    ("write_file", 0.8),
    ("status", 0.3),
];

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let [_, url, count] = &Vec::from_iter(env::args())[..] else {
        return Err("give a URL and a count".into());
    };
    let (store, count) = (Store::open(url).await?, count.parse::<u32>()?);
    let (mut random, first) = (SmallRng::seed_from_u64(1), Timestamp::now() - MONTH);
    let mut durations = BTreeMap::<&str, Vec<f64>>::new();
    for numbers in Vec::from_iter(0..count).chunks(100) {
        let sandboxes = numbers
            .iter()
            .map(|&number| SimulatedSandbox::new(first + MONTH * number / count, &mut random));
        let sandboxes = Vec::from_iter(sandboxes);
        let mut batch = Batch::default();
        for SimulatedSandbox { sandbox, .. } in &sandboxes {
            let series = Arc::new(Series::from(sandbox));
            for (kind, usual_ms) in KINDS.into_iter().cycle().take(100) {
                let spread: f64 = (0..3).map(|_| random.random_range(-1.0..1.0)).sum();
                let duration = Duration::from_secs_f64(usual_ms * spread.exp() / 1000.0);
                durations.entry(kind).or_default().push(duration.as_secs_f64() * 1000.0);
                let (at, sandbox, series) =
                    (sandbox.created_at, sandbox.id.clone(), series.clone());
                batch.add(Operation {
                    at,
                    sandbox,
                    series,
                    kind,
                    error: None,
                    duration,
                    bytes: 100,
                });
            }
        }
        let lives = try_join_all(sandboxes.iter().map(|life| life.record(&store)));
        tokio::try_join!(lives, store.write_operations(&batch, Timestamp::now()))?;
    }
    store.pack_latency(Timestamp::now()).await?;
    for all in durations.values_mut() {
        all.sort_by(f64::total_cmp);
        *all = [50, 95, 99].map(|percent| all[(all.len() * percent).div_ceil(100) - 1]).into();
    }
    println!("{}", serde_json::to_string(&durations)?);
    Ok(())
}

struct SimulatedSandbox {
    sandbox: Sandbox,
    /// The length of each running interval, and of each pause between them.
    stretch: Duration,
    pauses: u32,
    /// How long its machine waited in a pool.
    pooled_for: Option<Duration>,
}

impl SimulatedSandbox {
    /// On any day five experiments run, each for one team, over a thousand images.
    fn new(at: Timestamp, random: &mut SmallRng) -> Self {
        let mut sandbox = sandbox(BACKENDS[random.random_range(0..3)], at);
        let experiment = at.as_second() / 86_400 % 1000 + random.random_range(0..5);
        sandbox.owner = Some(format!("team-{}", experiment % 4));
        sandbox.tags.experiment = Some(format!("experiment-{experiment}"));
        sandbox.tags.labels.insert("step".into(), random.random_range(0..200).to_string());
        sandbox.image = format!("task-{}", random.random_range(0..1000));
        let pauses = if random.random_ratio(2, 10) { random.random_range(1..=3) } else { 0 };
        let stretch = Duration::from_secs(random.random_range(30..1800)) / (pauses + 1);
        let pooled_for =
            random.random_ratio(3, 10).then(|| Duration::from_secs(random.random_range(1..600)));
        Self { sandbox, stretch, pauses, pooled_for }
    }

    async fn record(&self, store: &Store) -> Result<(), StoreError> {
        if let Some(time) = self.pooled_for {
            let mut pooled =
                sandbox(&self.sandbox.placement.backend, self.sandbox.created_at - time);
            (pooled.owner, pooled.placement.pool) = (Some("(pool)".into()), Some("warm".into()));
            pooled.tags.experiment = Some("pool:warm".into());
            pooled.tags.labels.insert("pool".into(), "warm".into());
            pooled.image.clone_from(&self.sandbox.image);
            run(store, &pooled, time, 0).await?;
        }
        run(store, &self.sandbox, self.stretch, self.pauses).await
    }
}

fn sandbox(backend: &str, at: Timestamp) -> Sandbox {
    let resources = Resources { millicpus: 2000, memory: ByteSize::gib(8), ..Resources::default() };
    let rate = Price::SELF_HOSTED.rate(&resources);
    let spec = Spec {
        resources,
        network: true,
        own_kernel: false,
        idle_timeout: MONTH,
        max_lifetime: MONTH,
    };
    let placement = Placement { backend: backend.into(), ..Placement::default() };
    let mut sandbox = Sandbox::new(SandboxId::random(), spec, placement, at);
    sandbox.meter.rate = rate;
    sandbox
}

fn apply(sandbox: &mut Sandbox, event: Event, at: Timestamp) {
    let limits = Limits { max_idle_timeout: MONTH, retention: MONTH };
    *sandbox = lifecycle::apply(sandbox, event, at, limits).expect("the events are in order").0;
}

fn start(sandbox: &mut Sandbox, start: Start, at: Timestamp) {
    apply(sandbox, Event::Admit { start, rate: sandbox.meter.rate }, at);
    let attempt = Box::new(sandbox.clone());
    apply(sandbox, Event::StartFinished { attempt, outcome: Ok(()) }, at);
}

fn report(sandbox: &mut Sandbox, report: Report, at: Timestamp) {
    apply(sandbox, Event::about(sandbox, report), at);
}

/// Records a sandbox's whole life in one transaction. A gateway uses several, but leaves the same rows.
async fn run(
    store: &Store,
    new: &Sandbox,
    stretch: Duration,
    pauses: u32,
) -> Result<(), StoreError> {
    let (mut transaction, mut sandbox) = (store.begin().await?, new.clone());
    start(&mut sandbox, Start::Create, new.created_at);
    transaction.insert(&sandbox).await?;
    for step in 1..=2 * pauses + 1 {
        let (before, at) =
            (sandbox.clone(), (new.created_at + stretch * step).min(Timestamp::now()));
        match sandbox.phase {
            Phase::Paused => start(&mut sandbox, Start::Resume, at),
            _ if step < 2 * pauses => report(&mut sandbox, Report::Paused { detail: None }, at),
            _ => {
                apply(&mut sandbox, Event::Stop, at);
                report(&mut sandbox, Report::Released, at);
            }
        }
        transaction.save(&before, &sandbox).await?;
    }
    transaction.commit().await
}
