//! Gives sandboxes outbound internet access. The helper's `net` module forwards and filters the
//! packets.

mod dns;

use std::{
    env, io,
    path::{Path, PathBuf},
    sync::Arc,
};

use sandgate_jail::{Destination, NetworkPlan, Task};
use serde::Deserialize;

use self::dns::Dns;
use super::jail::Jail;

const REMEDY: &str = "for outbound internet, install the package `passt`, let the gateway's user \
    open /dev/net/tun, give the machine an IPv4 default route, and restart the gateway";

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct NetworkConfig {
    /// Destinations that sandboxes may reach even if they are private or listed in `deny`.
    pub allow: Vec<Destination>,
    /// Destinations on the internet that sandboxes may not reach.
    pub deny: Vec<Destination>,
}

pub(super) struct Network {
    jail: Arc<Jail>,
    /// An error here says why sandboxes cannot have outbound access.
    plan: io::Result<NetworkPlan>,
    dns: Dns,
}

impl Network {
    pub(super) async fn new(config: &NetworkConfig, jail: Arc<Jail>) -> Self {
        let dns = Dns::of_this_machine();
        let plan = async {
            let NetworkConfig { mut allow, deny } = config.clone();
            allow.extend(dns.servers().map(Destination::from));
            let plan = NetworkPlan { passt: find_passt()?, allow, deny };
            jail.run(Path::new("/"), Task::ProbeNetwork { plan: plan.clone() }).await?;
            Ok(plan)
        };
        Self { plan: plan.await, jail, dns }
    }

    /// The network features that sandboxes lack on this machine, each with its remedy.
    pub(super) fn limitations(&self) -> Vec<String> {
        match &self.plan {
            Err(cause) => vec![format!("sandboxes have loopback only ({cause}): {REMEDY}")],
            Ok(_) if self.dns.servers().next().is_none() => {
                vec![
                    "sandboxes resolve no names: put an IPv4 nameserver in /etc/resolv.conf".into(),
                ]
            }
            Ok(_) => Vec::new(),
        }
    }

    /// The text of `/etc/resolv.conf` in a sandbox that asks for a network.
    pub(super) fn resolv_conf(&self) -> String {
        self.plan.as_ref().map(|_| self.dns.resolv_conf()).unwrap_or_default()
    }

    /// Connects the sandbox whose first process is `init`, until that process exits. The sandbox's
    /// loopback must be up, and no workload may be running yet.
    pub(super) async fn attach(&self, init: i32) -> io::Result<()> {
        let Ok(plan) = &self.plan else { return Ok(()) };
        let task = Task::AttachNetwork { plan: plan.clone(), init };
        self.jail.run(Path::new("/"), task).await.map(drop)
    }
}

fn find_passt() -> io::Result<PathBuf> {
    env::split_paths(&env::var_os("PATH").unwrap_or_default())
        .map(|folder| folder.join("passt"))
        .find(|program| program.is_absolute() && program.is_file())
        .ok_or_else(|| io::Error::other("passt is not on PATH"))
}
