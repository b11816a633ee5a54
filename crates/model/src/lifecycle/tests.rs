//! Random histories of one sandbox, with replicas that crash and events that come late or twice.

use std::time::Duration;

use jiff::Timestamp;
use rand::{RngExt, SeedableRng, rngs::SmallRng};

use super::*;
use crate::{Money, Placement, Rate, Resources, SandboxId, Spec, Terms};

const SECOND: Duration = Duration::from_secs(1);
const LIMITS: Limits =
    Limits { max_idle_timeout: Duration::from_secs(900), retention: Duration::from_secs(3000) };
/// One nano-dollar a millisecond, so that a cost equals its billed time.
const RATE: Rate = Rate { per_hour: Money::from_nanos(3_600_000) };

/// The machine as its backend knows it.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Machine {
    Absent,
    Running,
    /// Paused or halted.
    Suspended,
}

/// Something that a replica has begun. It finishes at any later time, or never.
enum Work {
    /// With the record as the replica last saw it.
    Effect(Box<Sandbox>, Effect),
    Delivery(Event),
}

struct World {
    random: SmallRng,
    now: Timestamp,
    record: Sandbox,
    machine: Machine,
    work: Vec<Work>,
    /// Whether replicas crash, repeat themselves, and find no room or a failing backend.
    has_faults: bool,
    /// The time spent in `starting` and `running`, counted from the changes of phase alone.
    billable: Duration,
    billable_since: Option<Timestamp>,
    /// Each event that applied, with its outcome. It is printed if the history fails.
    trace: Vec<(&'static str, Phase, Option<Effect>, Machine)>,
}

impl Drop for World {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.trace.iter().for_each(|step| eprintln!("{step:?}"));
        }
    }
}

fn describe(event: &Event) -> &'static str {
    if let Event::Reported(_, report) = event { report.into() } else { event.into() }
}

fn draft(now: Timestamp) -> Sandbox {
    let spec = Spec {
        resources: Resources::default(),
        network: true,
        own_kernel: false,
        idle_timeout: 600 * SECOND,
        max_lifetime: 2000 * SECOND,
    };
    Sandbox::new(SandboxId::from([0; 16]), spec, Placement::default(), now)
}

impl World {
    fn new(seed: u64) -> Self {
        let (mut random, now) = (SmallRng::seed_from_u64(seed), Timestamp::UNIX_EPOCH);
        let terms = Terms {
            run_for: random.random_bool(0.3).then_some(100 * SECOND),
            pause_at_deadline: random.random(),
            ..Terms::default()
        };
        let keep_stopped_for = random.random_bool(0.5).then_some(1000 * SECOND);
        let mut world = Self {
            random,
            now,
            record: Sandbox { terms, keep_stopped_for, ..draft(now) },
            machine: Machine::Absent,
            work: Vec::new(),
            has_faults: true,
            billable: Duration::ZERO,
            billable_since: None,
            trace: Vec::new(),
        };
        world.schedule(Start::Create);
        world
    }

    fn fault(&mut self, probability: f64) -> bool {
        self.has_faults && self.random.random_bool(probability)
    }

    fn send(&mut self, event: Event) {
        let (kind, changed) = (describe(&event), apply(&self.record, event, self.now, LIMITS));
        let Some((record, effect)) = changed else { return };
        self.trace.push((kind, record.phase, effect.clone(), self.machine));
        let before = std::mem::replace(&mut self.record, record);
        let record = &self.record;

        let is_billable = matches!(record.phase, Phase::Starting(_) | Phase::Running);
        if is_billable {
            self.billable_since.get_or_insert(self.now);
        } else if let Some(since) = self.billable_since.take() {
            // An end that is learnt late is dated back, but not into an interval that has closed.
            let end = record.state_since.max(before.meter.since.unwrap());
            self.billable += end.duration_since(since).unsigned_abs();
        }
        assert_eq!(record.meter.since.is_some(), is_billable);
        assert!(!is_billable || (record.is_active() && record.has_machine()));
        let is_finished = record.state().has_ended() && !record.has_machine();
        assert_eq!(record.check_at.is_none(), is_finished, "it must be checked until it is gone");
        if before.state().has_ended() && !record.state().has_ended() {
            assert_eq!(before.machine, MachineState::Halted, "only kept files are restarted");
        }
        self.work.extend(effect.map(|effect| Work::Effect(Box::new(record.clone()), effect)));
    }

    fn report(&mut self, seen: &Sandbox, report: Report) {
        self.work.push(Work::Delivery(Event::about(seen, report)));
    }

    fn schedule(&mut self, start: Start) {
        if self.fault(0.2) {
            self.send(Event::Enqueue { start, rate: RATE, cause: String::new() });
        } else {
            self.send(Event::Admit { start, rate: RATE });
        }
    }

    fn finish_some_work(&mut self) {
        if self.work.is_empty() {
            return;
        }
        let index = self.random.random_range(0..self.work.len());
        match self.work.swap_remove(index) {
            Work::Effect(..) if self.fault(0.1) => {}
            Work::Effect(seen, effect) => self.carry_out(seen, effect),
            Work::Delivery(_) if self.fault(0.1) => {}
            Work::Delivery(event) => {
                if self.fault(0.2) {
                    self.work.push(Work::Delivery(event.clone()));
                }
                self.send(event);
            }
        }
    }

    fn carry_out(&mut self, seen: Box<Sandbox>, effect: Effect) {
        let exists = self.machine != Machine::Absent;
        match effect {
            // The backend had no room, so the start asks for admission again.
            Effect::Start
                if !exists && seen.version() == self.record.version() && self.fault(0.2) =>
            {
                self.schedule(Start::Create);
            }
            Effect::Start => {
                let can_start = exists || seen.phase == Phase::Starting(Start::Create);
                if can_start && !self.fault(0.1) {
                    self.machine = Machine::Running;
                }
                let worked = self.machine == Machine::Running && !self.fault(0.1);
                let outcome = if worked { Ok(()) } else { Err(Failure::new("")) };
                let was_cut_short = seen.generation != self.record.generation;
                let event = Event::StartFinished { attempt: seen, outcome };
                // A replica that wakes a machine too late and then also dies leaves it running. No
                // record can know of that, so the sandbox agent's idle timer ends such a machine.
                if was_cut_short { self.send(event) } else { self.work.push(Work::Delivery(event)) }
            }
            Effect::Configure => {}
            Effect::Pause if !exists => {}
            Effect::PauseAgain { .. } if !exists => self.report(&seen, lost(self.now)),
            Effect::Pause | Effect::PauseAgain { .. } => {
                self.machine = Machine::Suspended;
                self.report(&seen, Report::Paused { detail: None });
            }
            Effect::Halt | Effect::Remove => {
                let is_kept = exists && effect == Effect::Halt;
                self.machine = if is_kept { Machine::Suspended } else { Machine::Absent };
                self.report(&seen, Report::Released);
            }
        }
    }

    /// What the reconciler does with a record whose check is due.
    fn check(&mut self, idle_for: Duration) {
        let Sandbox { check_at, lease_until, .. } = self.record;
        if check_at.is_none_or(|at| at > self.now) || lease_until > Some(self.now) {
            return;
        }
        self.record.lease_until = Some(self.now + LEASE);
        let report = match (self.record.phase, self.machine) {
            (Phase::Running, Machine::Absent) => lost(self.now),
            (Phase::Running, Machine::Suspended) => Report::Paused { detail: None },
            _ => Report::Checked { lease: self.record.lease_until, idle_for },
        };
        self.work.push(Work::Delivery(Event::about(&self.record, report)));
    }

    fn sweep(&mut self) {
        if !self.record.has_machine() {
            self.machine = Machine::Absent;
        }
    }

    fn step(&mut self) {
        let time = self.random.random_range(0..200) * SECOND;
        match self.random.random_range(0..60) {
            0..30 => self.finish_some_work(),
            30..34 => self.now += time / 100,
            34..36 => self.now += time,
            36..42 => self.check(4 * time),
            42..48 => match (self.record.phase, self.record.possible_start()) {
                (Phase::Starting(_), _) | (_, None) => {}
                (_, Some(start)) => self.schedule(start),
            },
            48..52 if self.record.phase == Phase::Running => {
                self.work.push(Work::Effect(Box::new(self.record.clone()), Effect::Pause));
            }
            52 | 53 => self.send(Event::Stop),
            54 => self.send(Event::Discard),
            55 => self.send(Event::SetDeadline(TimeLeft::Exactly(time))),
            56 => self.send(Event::KeepPausedFor(Some(10 * time))),
            57 if self.fault(0.3) => self.machine = Machine::Absent,
            58 if self.fault(0.5) => {
                let since = self.now - time / 10;
                self.send(Event::about(&self.record, Report::Unreachable { since }));
            }
            _ => self.sweep(),
        }
    }

    /// Lets replicas without faults finish all work, and then make every check that is due.
    fn settle(&mut self, check_every: Duration, idle_for: Duration) {
        self.has_faults = false;
        for _ in 0..3 {
            self.now += check_every;
            self.check(idle_for);
            while !self.work.is_empty() {
                self.finish_some_work();
            }
            self.sweep();
        }
    }
}

fn lost(at: Timestamp) -> Report {
    Report::Ended { reason: EndReason::BackendLost, detail: None, at }
}

#[test]
fn any_history_bills_running_time_removes_the_machine_and_frees_its_place() {
    let mut visits = std::collections::BTreeMap::<_, u32>::new();
    for seed in 0..100_000 {
        let outcome = std::panic::catch_unwind(|| {
            let mut world = World::new(seed);
            (0..seed % 80).for_each(|_| world.step());
            let phase = world.record.phase;

            world.settle(61 * SECOND, Duration::ZERO);
            let runs = world.machine == Machine::Running;
            assert_eq!(world.record.meter.since.is_some(), runs, "billed exactly while it runs");
            assert_eq!(world.record.is_active(), runs, "holds a place exactly while it runs");

            // With no more calls, every sandbox ends, and nothing of it stays.
            world.settle(LIMITS.retention, Duration::MAX);
            let Sandbox { meter, .. } = world.record;
            assert_eq!((world.machine, world.record.check_at), (Machine::Absent, None));
            assert!(!world.record.is_active() && meter.since.is_none());
            assert_eq!(meter.time, world.billable);
            assert_eq!(meter.cost.nanos() as u128, world.billable.as_millis());
            phase
        });
        let phase = outcome.unwrap_or_else(|_| panic!("the history with seed {seed} failed"));
        *visits.entry(format!("{phase:?}")).or_default() += 1;
    }
    let starts = ["Create", "Resume", "Restart"];
    let pending = starts.map(|start| [format!("Queued({start})"), format!("Starting({start})")]);
    for phase in pending.as_flattened().iter().map(String::as_str).chain(["Running", "Paused"]) {
        assert!(visits.get(phase) > Some(&20), "few histories end in {phase}: {visits:?}");
    }
}

#[test]
fn starting_costs_money_but_no_lifetime_and_a_pause_costs_neither() {
    let at = |second| Timestamp::from_second(second).unwrap();
    let step =
        |record: Sandbox, event, second| apply(&record, event, at(second), LIMITS).unwrap().0;
    let rate = Rate { per_hour: Money::from_nanos(3600) };
    let start = |record, start, from, to| {
        let record = step(record, Event::Admit { start, rate }, from);
        let attempt = Box::new(record.clone());
        step(record, Event::StartFinished { attempt, outcome: Ok(()) }, to)
    };
    let mut sandbox = draft(at(0));
    sandbox.spec.max_lifetime = 100 * SECOND;

    let sandbox = start(sandbox, Start::Create, 0, 5);
    let paused = Event::about(&sandbox, Report::Paused { detail: None });
    let sandbox = start(step(sandbox, paused, 15), Start::Resume, 500, 500);
    assert_eq!(sandbox.lifetime_left(at(520)), Duration::from_secs(70));

    let sandbox = step(sandbox, Event::Stop, 530);
    assert_eq!(sandbox.meter.cost_at(at(9999)).nanos(), 45);
}
