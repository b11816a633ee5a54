//! The executable: command line, configuration and wiring.
//!
//! Failures here end the program, so they are `anyhow` errors whose chain of causes is printed.

mod agent;
mod backends;
mod bench;
mod client;
mod config;
mod database;
mod doctor;
mod images;
mod keys;
mod logging;
mod registries;
mod serve;
mod storage;

use std::{path::PathBuf, process::ExitCode};

use clap::{CommandFactory, Parser, Subcommand};

const EXAMPLES: &str = "\
Examples:
  sandgate serve                                 # run sandboxes on this machine
  sandgate serve --backend kubernetes            # or on the cluster of your kubeconfig
  sandgate exec $(sandgate start host) uname -a  # start one, and run a command in it
  sandgate cost --by experiment,day              # see what they cost
  sandgate keys create evals                     # turn keys on, and print the first
  sandgate images build ./task -t task           # build a Dockerfile
  sandgate images prepare images.txt             # pull images ahead of a run";

#[derive(Parser)]
#[command(version, about, after_help = EXAMPLES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the gateway
    Serve(serve::Serve),
    #[command(flatten)]
    Client(client::Command),
    /// Time starts, commands, files and more on each backend of a running gateway
    Bench(bench::Bench),
    /// Manage API keys
    #[command(subcommand)]
    Keys(keys::Keys),
    /// Tell sandgate about a restored database
    #[command(subcommand)]
    Database(database::Database),
    /// Build, list, remove, import or pull images
    #[command(subcommand)]
    Images(images::Images),
    /// Check the configuration, the database and each backend, and say how to fix what fails
    Doctor(doctor::Doctor),
    /// Print the script that completes commands in a shell
    Completions { shell: clap_complete::Shell },
    /// Write the agent to a file. A pod's init container runs this.
    #[command(hide = true)]
    CopyAgent { path: PathBuf },
}

#[tokio::main]
async fn main() -> ExitCode {
    choose_tls();
    run(Cli::parse().command).await.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}

fn choose_tls() {
    // It fails only if there is a provider already.
    #[expect(deprecated, reason = "kube and sqlx are built on ring")]
    rustls::crypto::ring::default_provider().install_default().ok();
}

async fn run(command: Command) -> anyhow::Result<ExitCode> {
    match command {
        Command::Client(command) => return command.run().await,
        Command::Bench(bench) => return bench.run().await,
        Command::Doctor(doctor) => return Ok(doctor.run().await),
        Command::Serve(serve) => serve.run().await?,
        Command::Keys(keys) => keys.run().await?,
        Command::Database(database) => database.run().await?,
        Command::Images(images) => images.run().await?,
        Command::CopyAgent { path } => agent::copy_to(&path)?,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "sandgate", &mut script);
            client::table::write_out(script)?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    /// The manual's `external` examples need a cluster or an account, so no suite runs them.
    #[test]
    fn the_examples_of_the_help_and_the_manual_are_valid_commands() {
        choose_tls();
        let pages = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs")).unwrap();
        let pages =
            Vec::from_iter(pages.filter_map(|page| fs::read_to_string(page.unwrap().path()).ok()));
        let external = pages
            .iter()
            .flat_map(|page| page.split("```"))
            .filter(|block| block.starts_with("sh external"));
        let lines = external.chain([EXAMPLES]).flat_map(str::lines).map(str::trim);
        let commands = Vec::from_iter(lines.filter(|line| line.starts_with("sandgate ")));
        assert!(commands.len() > EXAMPLES.lines().count(), "{commands:?}");
        for command in commands {
            let parsed = Cli::try_parse_from(shlex::split(command).unwrap());
            assert!(parsed.is_ok(), "{command}: {}", parsed.err().unwrap());
        }
    }
}
