//! Chooses the most capable mapping of user and group ids that the gateway's user is allowed.

use std::fs;

use rustix::process::geteuid;
use sandgate_jail::{Ids, Range};

/// The range of ids that systemd leaves unassigned. Stored files have these owners, so the range
/// must never change.
const UNASSIGNED: Range = Range { first: 0x7000_0000, count: 0x0ffe_0000 };

/// Returns the mapping to try first. If the system refuses it, the caller falls back to
/// [`Ids::Single`].
pub(super) fn preferred() -> Ids {
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    let uid = geteuid().as_raw();
    let ids = if uid == 0 {
        let maps = ["/proc/self/uid_map", "/proc/self/gid_map"].map(read);
        let ranges = assignable_range(&maps[0]).zip(assignable_range(&maps[1]));
        let upper = maps.iter().all(|map| has_upper_range(map));
        ranges.map(|(users, groups)| Ids::Shifted { users, groups, upper })
    } else {
        let name = accounts().into_iter().find(|account| account.uid == uid).map(|own| own.name);
        let owners = [uid.to_string(), name.or(std::env::var("USER").ok()).unwrap_or_default()];
        let granted = |path| subordinate(&read(path), &owners);
        let ranges = granted("/etc/subuid").zip(granted("/etc/subgid"));
        ranges.map(|(users, groups)| Ids::Subordinate { users, groups })
    };
    ids.unwrap_or(Ids::Single)
}

/// Identifies the part of a mapping that determines the owners of stored files. The key goes into
/// the names of cached layers, so it is part of the data folder's format. The upper range is left
/// out because it only adds ids.
pub(super) fn storage_key(ids: Ids) -> String {
    let text = |Range { first, count }| format!("Range {{ first: {first}, count: {count} }}");
    let (kind, users, groups) = match ids {
        Ids::Shifted { users, groups, .. } => ("Shifted", users, groups),
        Ids::Subordinate { users, groups } => ("Subordinate", users, groups),
        Ids::Single => return "Single".into(),
    };
    format!("{kind} {{ users: {}, groups: {} }}", text(users), text(groups))
}

pub(super) struct Account {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    pub home: String,
    pub shell: String,
}

pub(super) fn accounts() -> Vec<Account> {
    let account = |line: &str| match line.split(':').collect::<Vec<_>>()[..] {
        [name, _, uid, gid, _, home, shell] => Some(Account {
            name: name.into(),
            uid: uid.parse().ok()?,
            gid: gid.parse().ok()?,
            home: home.into(),
            shell: shell.into(),
        }),
        _ => None,
    };
    fs::read_to_string("/etc/passwd").unwrap_or_default().lines().filter_map(account).collect()
}

/// The ids that root may assign to sandboxes, given its own `uid_map` or `gid_map`. In a container
/// there may be only a few.
fn assignable_range(map: &str) -> Option<Range> {
    let widest = widest_extent(map)?;
    if widest.first <= UNASSIGNED.first && widest.end() >= UNASSIGNED.end() {
        return Some(UNASSIGNED);
    }
    (widest.count > 0).then_some(widest)
}

fn has_upper_range(map: &str) -> bool {
    widest_extent(map)
        .is_some_and(|own| own.first <= UNASSIGNED.first && own.end() >= Range::UPPER.end())
}

/// The widest range in a `uid_map` or `gid_map`, excluding id 0.
fn widest_extent(map: &str) -> Option<Range> {
    let extent = |line: &str| {
        let mut numbers = line.split_whitespace().map(str::parse::<u32>);
        let (first, count) = (numbers.next()?.ok()?, numbers.nth(1)?.ok()?);
        Some(if first == 0 { Range { first: 1, count: count - 1 } } else { Range { first, count } })
    };
    map.lines().filter_map(extent).max_by_key(|range| range.count)
}

/// The widest grant to one of `owners` in the text of `/etc/subuid` or `/etc/subgid`.
fn subordinate(grants: &str, owners: &[String]) -> Option<Range> {
    let grant = |line: &str| match line.trim().split(':').collect::<Vec<_>>()[..] {
        [owner, first, count] if owners.iter().any(|own| own == owner) => {
            Some(Range { first: first.parse().ok()?, count: count.parse().ok()? })
        }
        _ => None,
    };
    grants.lines().filter_map(grant).max_by_key(|range| range.count)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn root_never_hands_out_its_own_id() {
        assert_eq!(assignable_range("  0  0 4294967295\n"), Some(UNASSIGNED));
        assert_eq!(assignable_range("0 100000 65536\n"), Some(Range { first: 1, count: 65535 }));
        assert_eq!(
            assignable_range("0 1000 1\n1 100000 65536\n"),
            Some(Range { first: 1, count: 65536 })
        );
        assert_eq!(assignable_range("0 1000 1\n"), None);
        assert!(has_upper_range("0 0 4294967295\n") && !has_upper_range("0 0 2147483648\n"));
    }

    #[test]
    fn layers_keep_the_names_that_they_were_stored_under() {
        let key = storage_key(Ids::Shifted { users: UNASSIGNED, groups: UNASSIGNED, upper: true });
        assert!(crate::registry::Digest::of(key).hex().starts_with("3685bb34"));
    }

    #[test]
    fn subordinate_ids_are_found_by_name_or_number() {
        let grants = "# note\nci:100000:65536\r\n1001:200000:10\nother:300000:99999\n";
        let found = |owner: &str| subordinate(grants, &[owner.into()]);
        assert_eq!(found("ci"), Some(Range { first: 100_000, count: 65536 }));
        assert_eq!(found("1001"), Some(Range { first: 200_000, count: 10 }));
        assert_eq!(found("c"), None);
    }
}
