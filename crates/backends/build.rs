//! Builds the static executables that run inside sandboxes, so that they can be embedded.
//!
//! They need their own compiler flags, which Cargo cannot give to a single dependency. That is why
//! this script runs a nested build.

use std::{env, error::Error, fs, path::PathBuf, process::Command};

/// Folders under `crates/`. Each holds the package `sandgate-<folder>`.
const GUESTS: [&str; 2] = ["agent", "jail"];

fn main() -> Result<(), Box<dyn Error>> {
    let out_dir = PathBuf::from(env::var("OUT_DIR")?);
    let target = env::var("TARGET")?;
    let profile = if env::var("PROFILE")? == "release" { "guest" } else { "guest-dev" };
    // The folder is outside this package's own, so that `cargo build` and `cargo clippy` share the work
    // although their OUT_DIRs differ.
    let target_dir =
        out_dir.ancestors().nth(3).ok_or("OUT_DIR is not in a target folder")?.join("guests");

    let status = Command::new(env::var("CARGO")?)
        .args(["build", "--profile", profile, "--target", &target])
        .args(GUESTS.map(|guest| format!("--package=sandgate-{guest}")))
        .env("CARGO_TARGET_DIR", &target_dir)
        .env("CARGO_BUILD_BUILD_DIR", &target_dir)
        .env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static\x1f-Crelocation-model=static")
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()?;
    if !status.success() {
        return Err("the executables for the inside of a sandbox did not build".into());
    }
    for guest in GUESTS {
        let built = target_dir.join(&target).join(profile).join(format!("sandgate-{guest}"));
        fs::copy(built, out_dir.join(guest))?;
    }
    for folder in GUESTS.iter().chain(&["archive", "link"]) {
        println!("cargo::rerun-if-changed=../{folder}/src");
        println!("cargo::rerun-if-changed=../{folder}/Cargo.toml");
    }
    println!("cargo::rerun-if-changed=../../Cargo.lock");
    Ok(())
}
