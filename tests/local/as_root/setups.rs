//! Gateways in mount namespaces of their own, so that the machine's accounts and mounts stay as they are.

use sandgate_harness::{Builder, Gateway};

/// The executable is opened first, since `nobody` may be unable to reach it. The gateway thus also
/// inherits a stray descriptor, and a strict umask, neither of which may reach a sandbox.
pub(crate) const AS_NOBODY: &str = r#"
    printf '%s\n' "$GRANT" > "$scratch/grant"
    mount --bind "$scratch/grant" /etc/subuid
    mount --bind "$scratch/grant" /etc/subgid
    chown 65534:65534 "$scratch" "$SANDGATE_CONFIG"
    umask 077
    exec setpriv --reuid 65534 --regid 65534 --clear-groups /proc/self/fd/99 "$@" 99<"$0""#;

pub(crate) fn root() -> Builder {
    assert!(rustix::process::geteuid().is_root(), "these tests need root");
    Gateway::builder()
}

pub(crate) fn user_with_subordinate_ids() -> Builder {
    after(AS_NOBODY).env("GRANT", "nobody:3000000:65536")
}

pub(crate) fn user_with_one_id() -> Builder {
    after(AS_NOBODY).env("GRANT", "")
}

pub(crate) fn after(script: &str) -> Builder {
    root().setup_script(script)
}
