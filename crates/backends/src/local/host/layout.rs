//! Which of the machine's files the image `host` shares, copies, hides or replaces.

use std::{
    collections::BTreeMap,
    env, fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use crate::local::ids::accounts;

/// Paths that are shared with the sandbox if they are folders, and copied if they are symbolic
/// links.
const PROGRAMS: &str = "/usr /bin /sbin /lib /lib32 /lib64 /libx32";
const PACKAGE_DATABASE: &str = "/var/lib/dpkg";

/// The places under `/usr` where people keep settings, data and their own projects.
const PRIVATE: &str = "/usr/etc /usr/home /usr/src /usr/var /usr/local/etc /usr/local/src /usr/local/var /usr/local/www";

/// The depth to which the folders of `/usr/local` are made writable, even if the gateway is not
/// root. It is enough for Python's `site-packages`.
const LOCAL_DEPTH: usize = 3;

/// A folder is split into separate mounts only if the files directly in it total at most this size,
/// because those files must be copied.
const MAX_LOOSE_BYTES: u64 = 16 << 20;

/// What programs need from `/etc`. A trailing `*` matches any ending.
const SETTINGS: &str = "adduser.conf alternatives apt/keyrings apt/preferences.d apt/sources.list* \
    apt/trusted.gpg* authselect ca-certificates* crypto-policies debconf.conf debian_version \
    default/useradd dpkg fonts gai.conf host.conf inputrc java* ld.so.* locale.alias localtime \
    login.defs lsb-release magic mime.types os-release pam.conf pam.d perl pki/ca-trust pki/tls/cert.pem \
    pki/tls/certs/ca-* pki/tls/openssl.cnf protocols python* services shells ssl/cert.pem ssl/certs \
    ssl/openssl.cnf terminfo timezone";

const EMPTY_FOLDERS: &str = "/dev /etc/apt/apt.conf.d /etc/profile.d /etc/skel /home /mnt /opt \
    /proc /srv /sys /var/cache/apt/archives/partial /var/cache/debconf \
    /var/lib/apt/lists/partial /var/log/apt /var/mail";

const FIXED_FILES: [(&str, &str); 4] = [
    ("/etc/environment", ""),
    ("/etc/nsswitch.conf", "passwd: files\ngroup: files\nshadow: files\nhosts: files dns\n"),
    ("/etc/security/limits.conf", ""),
    ("/etc/security/pam_env.conf", ""),
];

#[derive(Debug)]
pub(super) enum Entry {
    Folder(u32),
    File(u32, Vec<u8>),
    Link(PathBuf),
    /// An overlayfs whiteout, which hides the machine's file of this name.
    Hidden,
}

#[derive(Debug)]
pub(super) struct HostLayout {
    /// The mount points: `/`, and then the shared folders. A folder comes after any folder that
    /// contains it.
    pub mounts: Vec<PathBuf>,
    entries: BTreeMap<PathBuf, Entry>,
}

impl HostLayout {
    pub(super) fn scan(data_dir: &Path, as_root: bool) -> Self {
        let mut layout = Self { mounts: vec!["/".into()], entries: BTreeMap::new() };
        let table = fs::read_to_string("/proc/self/mountinfo").unwrap_or_default();
        let mounted: Vec<_> =
            table.lines().filter_map(|line| line.split(' ').nth(4)).map(Path::new).collect();
        let blocking_mounts = if as_root { &[] } else { &mounted[..] };
        let local = Some(Path::new("/usr/local")).filter(|local| mounted.contains(local));
        for path in
            paths(PROGRAMS).chain(local).chain(as_root.then_some(Path::new(PACKAGE_DATABASE)))
        {
            if let Ok(metadata) = fs::symlink_metadata(path) {
                layout.share(path, &metadata, blocking_mounts);
            }
        }
        // Two levels are enough, because deeper files outside `/usr/local` belong to the
        // distribution.
        layout.hide_unreadable(Path::new("/usr"), 2, 1);
        layout.hide_unreadable(Path::new("/usr/local"), usize::MAX, LOCAL_DEPTH);
        layout.add_settings();
        layout.add_accounts();
        for folder in paths(EMPTY_FOLDERS) {
            layout.add(folder, Entry::Folder(0o755));
        }
        for (folder, mode) in [("/root", 0o700), ("/run/lock", 0o1777), ("/var/tmp", 0o1777)] {
            layout.add(folder, Entry::Folder(mode));
        }
        for (link, target) in
            [("/etc/mtab", "/proc/mounts"), ("/var/lock", "/run/lock"), ("/var/run", "/run")]
        {
            layout.add(link, Entry::Link(target.into()));
        }
        for (path, text) in FIXED_FILES {
            layout.add(path, Entry::File(0o644, text.into()));
        }

        let login_users =
            accounts().into_iter().filter(|user| user.uid == 0 || !is_system(user.uid));
        let homes = login_users.map(|user| PathBuf::from(user.home)).chain(env::home_dir());
        for path in homes.chain(paths(PRIVATE).chain([data_dir]).map(PathBuf::from)) {
            path.canonicalize().into_iter().for_each(|path| layout.hide(&path));
        }
        layout
    }

    /// The entries of the mount at `target`, with paths relative to `target`. Each entry comes
    /// after its parent folder.
    pub(super) fn entries_of(&self, target: &Path) -> impl Iterator<Item = (&Path, &Entry)> {
        let own = move |path: &Path| self.mount_above(path) == Some(target);
        let entries = self.entries.iter().filter(move |(path, _)| own(path));
        entries.filter_map(move |(path, entry)| Some((path.strip_prefix(target).ok()?, entry)))
    }

    fn mount_above(&self, path: &Path) -> Option<&Path> {
        let parent = path.parent()?;
        self.mounts.iter().rfind(|mount| parent.starts_with(mount)).map(PathBuf::as_path)
    }

    fn add(&mut self, path: impl AsRef<Path>, entry: Entry) {
        let path = path.as_ref();
        for folder in path.ancestors().skip(1) {
            match self.entries.entry(folder.into()).or_insert(Entry::Folder(0o755)) {
                Entry::Folder(_) => {}
                _ => return,
            }
        }
        self.entries.insert(path.into(), entry);
    }

    /// Shares a folder with the sandbox. Only root can overlay a folder that contains mounts, as
    /// `/usr/lib` does under WSL. For other users, such a folder is assembled from its children,
    /// without those mounts.
    fn share(&mut self, path: &Path, metadata: &fs::Metadata, mounted: &[&Path]) {
        if !metadata.is_dir() {
            return self.copy(path, metadata);
        }
        let has_mounts = mounted.iter().any(|mount| mount.starts_with(path) && *mount != path);
        let loose_bytes = || children(path).map(|(_, metadata)| metadata.len()).sum::<u64>();
        if !has_mounts || loose_bytes() > MAX_LOOSE_BYTES {
            return self.mounts.push(path.into());
        }
        for (part, metadata) in children(path) {
            if is_public(&metadata) && !mounted.contains(&part.as_path()) {
                self.share(&part, &metadata, mounted);
            }
        }
    }

    /// Hides a path that is inside one of the shared folders. Other paths are not visible in the
    /// first place.
    fn hide(&mut self, path: &Path) {
        if paths(PROGRAMS).any(|shared| path.starts_with(shared) && path != shared) {
            self.entries.retain(|other, _| !other.starts_with(path));
            self.mounts.retain(|mount| !mount.starts_with(path));
            if self.mount_above(path) != Some(Path::new("/")) {
                self.add(path, Entry::Hidden);
            }
        }
    }

    /// Hides the files that are not world-readable, down to `depth`. Down to `writable_depth`, also
    /// makes the sandbox's root user the owner of the folders, so that it can add files whoever
    /// owns them on the machine.
    fn hide_unreadable(&mut self, folder: &Path, depth: usize, writable_depth: usize) {
        if depth == 0 || folder.is_symlink() {
            return;
        }
        for (path, metadata) in children(folder) {
            if !is_public(&metadata) {
                self.hide(&path);
            } else if metadata.is_dir() {
                if writable_depth > 0 {
                    self.add(&path, Entry::Folder(0o755));
                }
                self.hide_unreadable(&path, depth - 1, writable_depth.saturating_sub(1));
            }
        }
    }

    fn add_settings(&mut self) {
        for pattern in SETTINGS.split_whitespace().map(|pattern| format!("/etc/{pattern}")) {
            let stem = pattern.strip_suffix('*');
            let matches = |path: &str| stem.map_or(path == pattern, |stem| path.starts_with(stem));
            for (path, metadata) in Path::new(&pattern).parent().into_iter().flat_map(children) {
                if path.to_str().is_some_and(matches) {
                    self.copy(&path, &metadata);
                }
            }
        }
    }

    fn copy(&mut self, path: &Path, metadata: &fs::Metadata) {
        if !is_public(metadata) {
            return;
        }
        if metadata.is_dir() {
            self.add(path, Entry::Folder(0o755));
            children(path).for_each(|(path, metadata)| self.copy(&path, &metadata));
        } else if let Ok(target) = fs::read_link(path) {
            self.add(path, Entry::Link(target));
        } else if metadata.is_file()
            && let Ok(content) = fs::read(path)
            && !(path.starts_with("/etc/apt") && has_login(&content))
        {
            self.add(path, Entry::File(metadata.mode() & 0o755, content));
        }
    }

    /// Adds only the system accounts, which installed packages refer to. Their passwords are left
    /// out.
    fn add_accounts(&mut self) {
        let (mut users, mut passwords) = (String::new(), String::new());
        for user in accounts().into_iter().filter(|user| is_system(user.uid)) {
            let home = if user.uid == 0 { "/root" } else { &user.home };
            users += &format!("{}:x:{}:{}::{home}:{}\n", user.name, user.uid, user.gid, user.shell);
            passwords += &format!("{}:*:::::::\n", user.name);
        }
        let group = |line: &str| match line.split(':').collect::<Vec<_>>()[..] {
            [name, _, gid, _] if gid.parse().is_ok_and(is_system) => {
                Some(format!("{name}:x:{gid}:\n"))
            }
            _ => None,
        };
        let groups = fs::read_to_string("/etc/group").unwrap_or_default();
        let groups: String = groups.lines().filter_map(group).collect();
        self.add("/etc/passwd", Entry::File(0o644, users.into()));
        self.add("/etc/group", Entry::File(0o644, groups.into()));
        self.add("/etc/shadow", Entry::File(0o600, passwords.into()));
    }
}

fn paths(list: &str) -> impl Iterator<Item = &Path> {
    list.split_whitespace().map(Path::new)
}

/// Lists a folder. Entries that cannot be read are skipped, and so are left out of the image.
fn children(folder: &Path) -> impl Iterator<Item = (PathBuf, fs::Metadata)> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| Some((entry.path(), entry.metadata().ok()?)))
}

fn is_public(metadata: &fs::Metadata) -> bool {
    let needed = if metadata.is_dir() { 0o005 } else { 0o004 };
    metadata.mode() & needed == needed
}

fn is_system(id: u32) -> bool {
    id < 1000 || id == 65534
}

/// Whether the content has a URL with a user name in it, as the address of a private mirror may.
fn has_login(content: &[u8]) -> bool {
    let text = String::from_utf8_lossy(content);
    let mut authorities =
        text.split("://").skip(1).filter_map(|rest| rest.split(['/', ' ', '\n']).next());
    authorities.any(|authority| authority.contains('@'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hidden_folder_takes_its_contents_with_it_and_only_shared_ones_need_hiding() {
        let mut layout =
            HostLayout { mounts: vec!["/".into(), "/usr".into()], entries: BTreeMap::new() };
        layout.add("/usr/people/app/bin", Entry::Folder(0o755));
        for path in ["/usr/people/app", "/usr/people/app/data", "/home/web", "/usr", "/"] {
            layout.hide(Path::new(path));
        }
        let listed =
            |target| format!("{:?}", layout.entries_of(Path::new(target)).collect::<Vec<_>>());
        assert_eq!(listed("/usr"), r#"[("people", Folder(493)), ("people/app", Hidden)]"#);
        assert_eq!(listed("/"), r#"[("usr", Folder(493))]"#);
    }

    #[test]
    fn a_mirror_with_a_password_is_recognised() {
        assert!(has_login(b"deb https://ci:secret@mirror.test/debian stable main\n"));
        assert!(!has_login(b"# ask ops@mirror.test\ndeb http://mirror.test/a@b stable main\n"));
    }
}
