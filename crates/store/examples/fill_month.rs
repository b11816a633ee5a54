//! Fills a database with 30 days of made-up use, for `bench/reports.py`: 100 operations for each sandbox,
//! written as a gateway writes them. It prints the exact percentiles of each operation, in milliseconds.
//!
//!     fill_month DATABASE_URL SANDBOXES

use std::{collections::BTreeMap, env, error::Error, sync::Arc, time::Duration};

use futures::future::try_join_all;
use jiff::Timestamp;
use rand::{RngExt, SeedableRng, rngs::SmallRng};
use sandgate_model::{
    ByteSize, EndReason, MachineState, Placement, Price, Resources, Sandbox, SandboxId, Spec, State,
};
use sandgate_store::{Batch, Operation, Series, Store, StoreError};

const MONTH: Duration = Duration::from_secs(30 * 24 * 3600);
const BACKENDS: [&str; 3] = ["local", "cluster", "e2b"];
/// With their usual durations in milliseconds.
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
        let sandboxes =
            numbers.iter().map(|&number| sandbox(first + MONTH * number / count, &mut random));
        let sandboxes = Vec::from_iter(sandboxes);
        let mut batch = Batch::default();
        for (sandbox, _) in &sandboxes {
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
        let lives =
            try_join_all(sandboxes.iter().map(|(sandbox, life)| live(&store, sandbox, *life)));
        tokio::try_join!(lives, store.write_operations(&batch, Timestamp::now()))?;
    }
    for all in durations.values_mut() {
        all.sort_by(f64::total_cmp);
        *all = [50, 95, 99].map(|percent| all[(all.len() * percent).div_ceil(100) - 1]).into();
    }
    println!("{}", serde_json::to_string(&durations)?);
    Ok(())
}

/// On any day five experiments run, each for one team, over a thousand images.
fn sandbox(at: Timestamp, random: &mut SmallRng) -> (Sandbox, Duration) {
    let resources = Resources { millicpus: 2000, memory: ByteSize::gib(8), ..Resources::default() };
    let rate = Price::SELF_HOSTED.rate(&resources);
    let spec = Spec {
        resources,
        network: true,
        own_kernel: false,
        idle_timeout: MONTH,
        max_lifetime: MONTH,
    };
    let placement =
        Placement { backend: BACKENDS[random.random_range(0..3)].into(), ..Placement::default() };
    let mut sandbox = Sandbox::new(SandboxId::random(), spec, placement, rate, at);
    let experiment = at.as_second() / 86_400 % 1000 + random.random_range(0..5);
    sandbox.owner = Some(format!("team-{}", experiment % 4));
    sandbox.tags.experiment = Some(format!("experiment-{experiment}"));
    sandbox.image = format!("task-{}", random.random_range(0..1000));
    (sandbox, Duration::from_secs(random.random_range(30..1800)))
}

async fn live(store: &Store, sandbox: &Sandbox, life: Duration) -> Result<(), StoreError> {
    store.insert_sandbox(sandbox).await?;
    let run_and_stop = |sandbox: &mut Sandbox| {
        sandbox.enter(State::Running, sandbox.created_at);
        sandbox.end(EndReason::Requested, None, (sandbox.created_at + life).min(Timestamp::now()));
        (sandbox.machine, sandbox.check_at) = (MachineState::Removed, None);
    };
    store.update_sandbox(&sandbox.id, run_and_stop).await.map(drop)
}
