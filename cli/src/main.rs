//! The `anyrdma` command.
//!
//! A subcommand is a module with a clap `Arguments` and a `run`, a variant of [`Command`], and an
//! arm in [`run`]. It prints through [`output`], and returns a [`Status`] or the error that ended it.

#![forbid(unsafe_code)]

mod arguments;
mod bench;
mod conform;
mod connect;
mod interrupt;
mod journal;
mod output;
mod ping;
mod probe;
mod run;
mod serve;
mod status;

use std::process::ExitCode;

use anyrdma::Result;
use clap::{CommandFactory, Parser, Subcommand};
use tracing::Level;

use crate::arguments::Global;
use crate::journal::{Entry, Journal};
use crate::status::Status;

const EXAMPLES: &str = "\
Examples:
  anyrdma probe --measure                       what works here, put to the test
  anyrdma serve 127.0.0.1:7471                  an echo server
  anyrdma connect 127.0.0.1:7471 --send hello   a client for it
  anyrdma run -- ibv_devinfo                    any RDMA program, with no NIC

Exit status:
  0 done, 1 failed, 2 bad usage, 3 unsupported or a requirement unmet,
  4 rejected by the peer";

/// Probe, serve and test RDMA connections over InfiniBand, RoCE and iWARP.
#[derive(Parser)]
#[command(name = "anyrdma", version, max_term_width = 80, after_help = EXAMPLES)]
struct CommandLine {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    global: Global,
}

#[derive(Subcommand)]
enum Command {
    /// Show what each device can do, or what a peer agrees to
    Probe(probe::Arguments),
    /// Accept connections and echo their messages
    Serve(serve::Arguments),
    /// Connect, exchange messages and disconnect
    Connect(connect::Arguments),
    /// Test READ and WRITE with rping's protocol, as client or server
    Ping(ping::Arguments),
    /// Check transports against the conformance suite
    #[command(after_help = conform::EXAMPLES)]
    Conform(conform::Arguments),
    /// Measure connection rate, latency and bandwidth between two processes
    Bench(bench::Arguments),
    /// Run a program written to libibverbs, with no NIC and no root
    #[command(after_help = run::EXAMPLES)]
    Run(run::Arguments),
    /// Print a shell's completion script
    #[command(after_help = "Example:\n  source <(anyrdma completions bash)")]
    Completions {
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
}

fn run(command: Command, global: &Global) -> Result<Status> {
    match command {
        Command::Probe(arguments) => probe::run(&arguments, global),
        Command::Ping(arguments) => ping::run(&arguments, global),
        Command::Serve(arguments) => serve::run(&arguments, global),
        Command::Connect(arguments) => connect::run(&arguments, global),
        Command::Conform(arguments) => conform::run(&arguments, global),
        Command::Bench(arguments) => bench::run(&arguments, global),
        Command::Run(arguments) => run::run(&arguments, global),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut CommandLine::command(), "anyrdma", &mut script);
            output::line(String::from_utf8_lossy(&script).trim_end());
            Ok(Status::Done)
        }
    }
}

fn main() -> ExitCode {
    let CommandLine { command, global } = CommandLine::parse();
    show_tracing(global.verbose);
    let status = run(command, &global).unwrap_or_else(|error| {
        Journal::new(&global).record(&Entry::failure(&error));
        Status::from(&error)
    });
    match output::finish() {
        Ok(()) => status.into(),
        Err(error) => {
            output::complain(format_args!("cannot write the output: {error}"));
            Status::Failed.into()
        }
    }
}

fn show_tracing(verbosity: u8) {
    let level = match verbosity {
        0 => return,
        1 => Level::DEBUG,
        _ => Level::TRACE,
    };
    tracing_subscriber::fmt()
        .with_max_level(level)
        .with_timer(tracing_subscriber::fmt::time::uptime())
        .with_writer(std::io::stderr)
        // It would report a closed standard error by printing to it, which panics.
        .log_internal_errors(false)
        .init();
}
