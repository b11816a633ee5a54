//! Sandboxes churn through two replicas, with a fault every few seconds. The local ones share a small
//! machine with greedy ones.
//!
//! | Variable | Chooses | Default |
//! |---|---|---|
//! | `SANDGATE_SOAK_SECONDS` | how long | 60 |
//! | `SANDGATE_SOAK_SANDBOXES` | how many at once | 16 |
//! | `SANDGATE_SOAK_SEED` | the faults and the work, though not how they interleave | 1 |
//! | `KUBECONFIG` | a cluster as a third backend, with the image `SANDGATE_TEST_IMAGE` | none |

mod greedy;
mod tenant;

use std::{
    collections::BTreeMap,
    env, fs,
    process::Command,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use rand::{RngExt, SeedableRng, rngs::StdRng};
use rustix::process::Signal;
use sandgate_harness::{Client, E2bStandIn, Gateway, Machine, eventually, image};
use tokio::time::{Instant, sleep};

use self::tenant::{Tally, Tenant, World};
use crate::{
    database::{Condition, Database},
    machine_count, machines, memory_mib, on_local,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Fault {
    Kill,
    RollingRestart,
    DatabaseDown,
    DatabaseHangs,
    CutLinks,
    KilledAgent,
}

const FAULTS: [Fault; 6] = {
    use Fault::*;
    [Kill, RollingRestart, DatabaseDown, DatabaseHangs, CutLinks, KilledAgent]
};

/// Dropped in this order.
struct Deployment {
    database: Database,
    replicas: [Gateway; 2],
    stand_in: Arc<E2bStandIn>,
    _machine: Machine,
}

fn setting(name: &str, default: u64) -> u64 {
    env::var(format!("SANDGATE_SOAK_{name}")).map_or(default, |text| text.parse().unwrap())
}

fn has_cluster() -> bool {
    env::var_os("KUBECONFIG").is_some()
}

fn descriptors(gateway: &Gateway) -> usize {
    fs::read_dir(format!("/proc/{}/fd", gateway.pid())).unwrap().count()
}

impl Deployment {
    async fn start(size: u64) -> Self {
        let stand_in = E2bStandIn::start().await;
        // Each honest sandbox needs a little of its own.
        let megabytes = |each: u64| format!("{}M", 1024 + each * size);
        let machine = Machine::new(&megabytes(12), 1000 + 16 * size as u32, &megabytes(2));
        let mut builder =
            machine.apply_to(on_local()).e2b("cloud", &stand_in).env("SANDGATE_DRAIN_TIMEOUT", "3");
        if has_cluster() {
            // Each killed gateway would leave the two pods of its network check on a full node.
            builder =
                builder.config("[backends.cluster]\nkind = 'kubernetes'\nnetwork_policy = false");
        }
        let mut first = builder.start().await;
        let database = Database::interpose(&mut first);
        let second = first.replica();
        Self { database, replicas: [first, second], stand_in, _machine: machine }
    }

    /// The replicas before `spared` are not restarted.
    async fn suffer(&mut self, fault: Fault, spared: usize, world: &World, random: &mut StdRng) {
        let outage = Duration::from_millis(random.random_range(500..4000));
        match fault {
            Fault::Kill => self.replicas[random.random_range(spared..2)].restart(),
            Fault::RollingRestart => {
                for replica in &mut self.replicas[spared..] {
                    replica.signal(Signal::TERM);
                    assert!(replica.wait().success());
                    replica.restart();
                }
            }
            Fault::DatabaseDown | Fault::DatabaseHangs => {
                let hangs = fault == Fault::DatabaseHangs;
                self.database.set(if hangs { Condition::Hanging } else { Condition::Down });
                sleep(outage).await;
                self.database.set(Condition::Up);
            }
            Fault::CutLinks => self.stand_in.proxy.drop_links(None),
            Fault::KilledAgent => world.an_agent_is_to_die.store(true, Relaxed),
        }
    }

    /// Rows that are not done with, open cost intervals, and machines on each backend.
    async fn leftovers(&self) -> [i64; 5] {
        let gateway = &self.replicas[0];
        [
            gateway.count("SELECT COUNT(*) FROM sandboxes WHERE check_at IS NOT NULL").await,
            gateway.count("SELECT COUNT(*) FROM cost_intervals WHERE ended_at IS NULL").await,
            machine_count(gateway) as i64,
            self.stand_in.live_sandboxes().await,
            if has_cluster() { self.pods().await } else { 0 },
        ]
    }

    async fn pods(&self) -> i64 {
        let mut database = self.replicas[0].database().await;
        let deployment = sqlx::query_scalar("SELECT id FROM deployment").fetch_one(&mut database);
        let deployment: String = deployment.await.unwrap();
        let ours = format!("--selector=sandgate/deployment={deployment}");
        let pods =
            Command::new("kubectl").args(["get", "pods", "-Aoname", &ours]).output().unwrap();
        assert!(pods.status.success(), "{pods:?}");
        String::from_utf8_lossy(&pods.stdout).lines().count() as i64
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn nothing_is_lost_leaked_or_run_twice() {
    let length = Duration::from_secs(setting("SECONDS", 60));
    let (size, seed) = (setting("SANDBOXES", 16), setting("SEED", 1));
    let mut deployment = Deployment::start(size).await;
    let descriptors_before = descriptors(&deployment.replicas[0]);

    let mut places = vec![("local", "host".to_owned()); 3];
    places.push(("cloud", "template:host".to_owned()));
    places.extend(has_cluster().then(|| ("cluster", image())));
    let began = Instant::now();
    let world = Arc::new(World {
        replicas: deployment.replicas.each_ref().map(|replica| Client::new(&replica.url)),
        places,
        machines: machines(&deployment.replicas[0]),
        // About five starts a second at most, which two cores can bear.
        mean_life: Duration::from_secs((size / 5).max(8)),
        ends_at: began + length,
        an_agent_is_to_die: AtomicBool::new(false),
        tally: Default::default(),
    });
    let mut random = StdRng::seed_from_u64(seed);
    let tenant = |_| tokio::spawn(Tenant::new(world.clone(), random.random()).work());
    let mut tenants = Vec::from_iter((0..size).map(tenant));
    tenants.extend(
        (0..2).map(|first| tokio::spawn(greedy::work(world.clone(), random.random(), first, 2))),
    );

    // The first replica is left running after the first quarter, so that a leak has time to show.
    let (mut faults, mut deck, mut memory) = (BTreeMap::<_, u32>::new(), Vec::new(), Vec::new());
    while began.elapsed() < length {
        sleep(Duration::from_millis(random.random_range(1000..4000))).await;
        if deck.is_empty() {
            deck.extend(FAULTS);
        }
        let fault = deck.swap_remove(random.random_range(0..deck.len()));
        let spared = usize::from(began.elapsed() > length / 4);
        deployment.suffer(fault, spared, &world, &mut random).await;
        *faults.entry(fault).or_default() += 1;
        if began.elapsed() > length / 2 {
            memory.push(memory_mib(&deployment.replicas[0], "VmRSS"));
        }
    }
    for tenant in tenants {
        tenant.await.unwrap();
    }
    let tally = std::mem::take(&mut *world.tally.lock().unwrap());
    let (counted_usd, Tally { counts, broken_promises, .. }) = (tally.usd(), tally);
    let report =
        world.replicas[0].get("/v1/usage/cost?group_by=backend&experiment=honest").await.json();
    let rows = report["rows"].as_array().unwrap();
    let billed_usd: f64 = rows.iter().map(|row| row["cost_usd"].as_f64().unwrap()).sum();
    let error = (billed_usd / counted_usd - 1.0) * 100.0;
    let (halfway, at_the_end) = (memory[0], memory[memory.len() - 1]);
    println!("seed {seed}, {size} sandboxes for {length:?}\n{faults:?}\n{counts:#?}");
    println!("billed ${billed_usd:.6}, counted ${counted_usd:.6}: {error:+.3}%");
    println!("memory {halfway} MiB halfway, {at_the_end} MiB at the end");
    assert!(broken_promises.is_empty(), "{broken_promises:#?}");
    assert!(counts["sandboxes"] >= size && counts["commands"] >= size);
    assert!(counts["evictions"] > 0);

    eventually("nothing is left", async || deployment.leftovers().await == [0; 5]).await;
    // What stays open is connections to Postgres and to backends.
    let gateway = &deployment.replicas[0];
    let closed = async || descriptors(gateway) <= descriptors_before + 64;
    eventually("its descriptors are closed", closed).await;
    println!("descriptors {descriptors_before} before, {} after", descriptors(gateway));
    assert!(at_the_end <= halfway + halfway / 4 + 16);
    // Each sandbox's bill was checked already. In a short run, the tenants' doubt about when a call
    // took effect during an outage is itself more than 1% of the total.
    assert!(error.abs() < 1.0 || length < Duration::from_secs(300));
}
