//! The benchmark's trials. Each starts its own sandboxes, and the run stops any that are left.

use anyhow::Result;
use bytes::Bytes;
use futures::future::join_all;
use serde_json::Value;

use super::probe::Probe;

const MIB: usize = 1 << 20;

#[derive(Clone, Copy, clap::ValueEnum, strum::Display)]
#[strum(serialize_all = "kebab-case")]
pub(super) enum Trial {
    /// From asking for a sandbox to the reply of its first command, and its stop
    Start,
    /// The same, for many at once
    Burst,
    /// `echo hi`, alone and in a session
    Command,
    /// Uploads and downloads of 1 and 100 MiB
    Files,
    /// A process that writes 16 MiB, followed as events
    Output,
    /// A snapshot, and a fork up to its first command
    Snapshot,
    /// A pause and a resume
    Pause,
    /// Many sandboxes at once, in steps of a command, a write and a read
    Rollout,
}

impl Trial {
    pub(super) fn is_offered_by(self, backend: &Value) -> bool {
        match self {
            Self::Snapshot | Self::Pause => !backend[self.to_string()].is_null(),
            _ => true,
        }
    }

    pub(super) async fn run(self, probe: &Probe<'_>) -> Result<()> {
        let (many, few) = (probe.bench.samples, probe.bench.samples.div_ceil(20));
        match self {
            Self::Start => starts(probe, few).await,
            Self::Burst => {
                let measure = format!("start, {} at once", probe.bench.sandboxes);
                concurrently(probe, async || probe.time(&measure, probe.start()).await.map(drop))
                    .await
            }
            Self::Command => commands(probe, many).await,
            Self::Files => {
                transfers(probe, 1, many).await?;
                transfers(probe, 100, few).await
            }
            Self::Output => streams(probe, few).await,
            Self::Snapshot => copies(probe, few).await,
            Self::Pause => pauses(probe, few).await,
            Self::Rollout => rollout(probe).await,
        }
    }
}

async fn starts(probe: &Probe<'_>, count: u32) -> Result<()> {
    // The first start is not timed, because it may have to pull the image.
    probe.delete("sandboxes", &probe.start().await?).await?;
    for _ in 0..count {
        let id = probe.time("start", probe.start()).await?;
        probe.time("stop", probe.delete("sandboxes", &id)).await?;
    }
    Ok(())
}

async fn commands(probe: &Probe<'_>, count: u32) -> Result<()> {
    let id = probe.start().await?;
    for (measure, session) in [("command", None), ("command in a session", Some("bench"))] {
        probe.echo(&id, session).await?;
        for _ in 0..count {
            probe.time(measure, probe.echo(&id, session)).await?;
        }
    }
    Ok(())
}

async fn transfers(probe: &Probe<'_>, mib: usize, count: u32) -> Result<()> {
    let (content, id) = (random_bytes(mib * MIB), probe.start().await?);
    for _ in 0..count {
        probe.time(&format!("upload {mib} MiB"), probe.upload(&id, &content)).await?;
        probe.time(&format!("download {mib} MiB"), probe.download(&id, &content)).await?;
    }
    probe.delete("sandboxes", &id).await
}

async fn streams(probe: &Probe<'_>, count: u32) -> Result<()> {
    let id = probe.start().await?;
    for _ in 0..count {
        probe.time("stream 16 MiB", probe.stream(&id, 16 * MIB)).await?;
    }
    Ok(())
}

async fn copies(probe: &Probe<'_>, count: u32) -> Result<()> {
    let id = probe.start().await?;
    probe.upload(&id, &random_bytes(MIB)).await?;
    for _ in 0..count {
        let snapshot = probe.time("snapshot", probe.post_action(&id, "snapshots")).await?;
        probe.delete("snapshots", &snapshot).await?;
        let copy = probe.time("fork", probe.fork(&id)).await?;
        probe.delete("sandboxes", &copy).await?;
    }
    Ok(())
}

async fn pauses(probe: &Probe<'_>, count: u32) -> Result<()> {
    let id = probe.start().await?;
    for _ in 0..count {
        for action in ["pause", "resume"] {
            probe.time(action, probe.post_action(&id, action)).await?;
        }
    }
    Ok(())
}

async fn rollout(probe: &Probe<'_>) -> Result<()> {
    let (content, bench) = (random_bytes(4 << 10), probe.bench);
    let step = async |id: &str| {
        probe.echo(id, None).await?;
        probe.upload(id, &content).await?;
        probe.download(id, &content).await
    };
    let episode = async || {
        let id = probe.start().await?;
        for _ in 0..bench.steps {
            probe.time("rollout step", step(&id)).await?;
        }
        probe.delete("sandboxes", &id).await
    };
    let measure = format!("rollout, {} x {} steps", bench.sandboxes, bench.steps);
    probe.time(&measure, concurrently(probe, episode)).await
}

/// Runs `work` once per sandbox. Waits for all runs even if one fails, so that no start is in
/// flight during clean-up.
async fn concurrently(probe: &Probe<'_>, work: impl AsyncFn() -> Result<()>) -> Result<()> {
    join_all((0..probe.bench.sandboxes).map(|_| work())).await.into_iter().collect()
}

/// Random data, so that compression in transit cannot affect the timing.
fn random_bytes(length: usize) -> Bytes {
    let mut block = vec![0u8; length.min(MIB)];
    rand::fill(&mut block[..]);
    block.repeat(length / block.len()).into()
}
