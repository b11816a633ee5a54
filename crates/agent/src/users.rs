//! Finds users, and adds them without `useradd`, which an image may lack.

use std::{
    collections::HashSet,
    fs::{self, File},
    io::{self, ErrorKind, Write},
    os::unix::fs::OpenOptionsExt,
    path::Path,
};

use rustix::process::geteuid;
use sandgate_link::{
    Refusal,
    calls::{FindAccount, FoundAccount},
};

use crate::{
    account::{Account, read},
    process::find_shell,
    workspace::Workspace,
};

const FIRST_ID: u32 = 1000;

pub(crate) async fn find(
    workspace: &Workspace,
    call: FindAccount,
) -> Result<FoundAccount, Refusal> {
    let FindAccount { name, provide } = call;
    if provide && !ensure_user(&name)? {
        let own = workspace.account(None)?;
        let home = Some(own.home.clone()).filter(|home| Path::new(home).is_dir());
        return Ok(FoundAccount { user: None, home: home.unwrap_or_else(|| "/".into()) });
    }
    Ok(FoundAccount { home: Account::look_up(&name)?.home, user: Some(name) })
}

/// Adds the user if it is missing. Returns whether the user now exists and the agent can act as
/// that user.
fn ensure_user(name: &str) -> Result<bool, Refusal> {
    if !geteuid().is_root() {
        return Ok(false);
    }
    if Account::look_up(name).is_ok() {
        return Ok(true);
    }
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "_-".contains(c);
    if !name.starts_with(|c: char| c.is_ascii_lowercase() || c == '_')
        || !name.chars().all(is_allowed)
    {
        return Err(Refusal::invalid(format!("{name:?} cannot name a user")));
    }
    match add(name) {
        Ok(()) => Ok(true),
        Err(error) if error.kind() == ErrorKind::ReadOnlyFilesystem => Ok(false),
        Err(error) => Err(Refusal::cannot(format!("add the user {name}"), error)),
    }
}

fn add(name: &str) -> io::Result<()> {
    let (users, groups) = (read("/etc/passwd"), read("/etc/group"));
    let rows = users.lines().chain(groups.lines());
    let taken: HashSet<u32> = rows.filter_map(|row| row.split(':').nth(2)?.parse().ok()).collect();
    let id = (FIRST_ID..).find(|id| !taken.contains(id)).unwrap_or(FIRST_ID);
    let home = format!("/home/{name}");
    let shell = find_shell("bash").unwrap_or_else(|_| "/bin/sh".into());

    fs::create_dir_all(&home)?;
    let ids = Account::look_up(&format!("{id}:{id}")).map_err(io::Error::other)?;
    ids.take_ownership(File::open(&home)?)?;
    // Write the rule even if sudo is missing, since it may be installed later.
    fs::create_dir_all("/etc/sudoers.d")?;
    append(
        &format!("/etc/sudoers.d/{name}"),
        0o440,
        "",
        &format!("{name} ALL=(ALL:ALL) NOPASSWD: ALL"),
    )?;
    if !groups.lines().any(|row| row.split(':').next() == Some(name)) {
        append("/etc/group", 0o644, &groups, &format!("{name}:x:{id}:"))?;
    }
    // Write this last, so that a user who is listed is completely set up.
    append("/etc/passwd", 0o644, &users, &format!("{name}:*:{id}:{id}::{home}:{}", shell.display()))
}

fn append(path: &str, mode: u32, existing: &str, line: &str) -> io::Result<()> {
    let gap = if existing.is_empty() || existing.ends_with('\n') { "" } else { "\n" };
    // Opening a FIFO would block.
    let mut file = File::options()
        .append(true)
        .create(true)
        .mode(mode)
        .custom_flags(libc::O_NONBLOCK)
        .open(path)?;
    file.write_all(format!("{gap}{line}\n").as_bytes())
}
