//! Looks up users and groups. It parses `/etc/passwd` and `/etc/group` itself, because a static
//! program cannot use the C library's name service.

use std::{
    collections::HashMap,
    fs::File,
    io::{self, Read},
    os::{fd::AsFd, unix::fs::OpenOptionsExt},
};

use rustix::{
    fs::{Gid, Uid},
    io::Errno,
    process::{getegid, geteuid},
};
use sandgate_link::Refusal;

const MAX_FILE_BYTES: u64 = 16 << 20;

#[derive(Debug, PartialEq)]
pub(crate) struct Account {
    pub name: String,
    pub home: String,
    pub uid: Uid,
    pub gid: Gid,
    pub groups: Vec<Gid>,
}

impl Account {
    /// Parses `USER[:GROUP]`, where each part is a name or a number, as in an image's `USER`.
    pub(crate) fn look_up(spec: &str) -> Result<Self, Refusal> {
        Self::find(spec, &read("/etc/passwd"), &read("/etc/group"))
    }

    pub(crate) fn current() -> Self {
        let ids = format!("{}:{}", geteuid().as_raw(), getegid().as_raw());
        Self::look_up(&ids).expect("numbers need no entry")
    }

    fn find(spec: &str, passwd: &str, group_file: &str) -> Result<Self, Refusal> {
        let unknown = |what, name| Refusal::invalid(format!("the sandbox has no {what} {name:?}"));
        let (user, group) = spec.split_once(':').unwrap_or((spec, ""));
        // Root exists even in an image with no files.
        let entry = rows(passwd)
            .chain(rows("root:x:0:0::/root"))
            .find(|row| row.len() > 5 && (row[0] == user || row[2] == user))
            .unwrap_or_else(|| vec![user, "", user, "0", "", "/"]);
        let uid = id(entry[2]).ok_or_else(|| unknown("user", user))?;
        let gid = match group {
            "" => entry[3],
            _ => rows(group_file).find(|row| row[0] == group).map_or(group, |row| row[2]),
        };
        let gid = id(gid).ok_or_else(|| unknown("group", group))?;
        let memberships = rows(group_file)
            .filter(|row| row[3].split(',').any(|member| member == entry[0]))
            .filter_map(|row| id(row[2]));
        Ok(Self {
            name: entry[0].to_owned(),
            home: entry[5].to_owned(),
            uid: Uid::from_raw(uid),
            gid: Gid::from_raw(gid),
            groups: [gid].into_iter().chain(memberships).map(Gid::from_raw).collect(),
        })
    }

    pub(crate) fn is_agent_user(&self) -> bool {
        (self.uid, self.gid) == (geteuid(), getegid())
    }

    /// Makes this account the owner of a file that the agent has just created.
    pub(crate) fn take_ownership(&self, file: impl AsFd) -> io::Result<()> {
        if self.is_agent_user() { Ok(()) } else { set_owner(file, self.uid, self.gid) }
    }
}

/// Changes a file's owner. Does nothing if the agent is not root or the sandbox has only one id.
pub(crate) fn set_owner(file: impl AsFd, uid: Uid, gid: Gid) -> io::Result<()> {
    match rustix::fs::fchown(file, Some(uid), Some(gid)) {
        Ok(()) | Err(Errno::PERM | Errno::INVAL) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

/// Maps user and group ids to their names.
pub(crate) struct AccountNames {
    users: HashMap<u32, String>,
    groups: HashMap<u32, String>,
}

impl AccountNames {
    pub(crate) fn load() -> Self {
        // If an id has two names, the first is used.
        let names = |path| {
            let named = |row: Vec<&str>| Some((id(row[2])?, row[0].to_owned()));
            rows(&read(path)).rev().filter_map(named).collect()
        };
        Self { users: names("/etc/passwd"), groups: names("/etc/group") }
    }

    pub(crate) fn user(&self, uid: u32) -> String {
        self.users.get(&uid).cloned().unwrap_or_else(|| uid.to_string())
    }

    pub(crate) fn group(&self, gid: u32) -> String {
        self.groups.get(&gid).cloned().unwrap_or_else(|| gid.to_string())
    }
}

/// Reads `/etc/passwd` or `/etc/group`. The workload may have put a FIFO or an endless device there.
pub(crate) fn read(path: &str) -> String {
    let mut content = Vec::new();
    if let Ok(file) = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path) {
        let _ = file.take(MAX_FILE_BYTES).read_to_end(&mut content);
    }
    String::from_utf8_lossy(&content).into_owned()
}

fn rows(file: &str) -> impl DoubleEndedIterator<Item = Vec<&str>> {
    file.lines().map(|line| line.split(':').collect::<Vec<_>>()).filter(|row| row.len() > 3)
}

/// Rejects `u32::MAX`. The kernel reads it as "no change", which would leave a command running as
/// root.
fn id(text: &str) -> Option<u32> {
    text.parse().ok().filter(|&id| id != u32::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn find(spec: &str) -> Result<String, String> {
        let passwd = "# users\napp:x:1000:100:App:/home/app:/bin/sh\r\n";
        let groups = "users:x:100:\nwheel:x:10:web,app\n";
        let user = Account::find(spec, passwd, groups).map_err(|refusal| refusal.message)?;
        let groups: Vec<_> = user.groups.iter().map(|gid| gid.as_raw()).collect();
        Ok(format!("{} {} {groups:?} {}", user.name, user.uid.as_raw(), user.home))
    }

    #[test]
    fn users_and_groups_go_by_name_or_number() {
        assert_eq!(find("app").unwrap(), "app 1000 [100, 10] /home/app");
        assert_eq!(find("1000:7").unwrap(), "app 1000 [7, 10] /home/app");
        assert_eq!(find("42:wheel").unwrap(), "42 42 [10] /");
        assert_eq!(find("root").unwrap(), "root 0 [0] /root");
    }

    #[test]
    fn an_unknown_name_is_named() {
        assert_eq!(find("web").unwrap_err(), r#"the sandbox has no user "web""#);
        assert_eq!(find("app:staff").unwrap_err(), r#"the sandbox has no group "staff""#);
        assert!(find("4294967295").is_err());
    }
}
