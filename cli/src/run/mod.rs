//! `anyrdma run`: becomes a program that finds the drop-in libraries in the place of rdma-core's.

mod stage;

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

use anyrdma::{Error, ErrorKind, Result, Step, Transport};
use anyrdma_profiles::{Profile, Protocol};
use anyrdma_userspace::{launch, tap};
use clap::Args;

use crate::arguments::Global;
use crate::output;
use crate::status::Status;

pub const EXAMPLES: &str = "\
The transport is user-roce, or with --transport, user-iwarp.

Examples:
  anyrdma run -- ibv_devinfo
  anyrdma run --loss 1 --pcap test.pcap -- make test

Exit status:
  the program's, or 126 if it cannot be started and 127 if it is not found";

#[derive(Args)]
pub struct Arguments {
    /// Have the limits and missing verbs of a NIC, such as mlx5 or cxgb4
    #[arg(long = "as", value_name = "PROFILE", value_parser = Profile::named)]
    profile: Option<&'static Profile>,
    /// Drop this share of the packets that arrive
    #[arg(long, value_name = "PERCENT", value_parser = percentage)]
    loss: Option<f64>,
    /// Write the packets to a file that Wireshark opens
    #[arg(long, value_name = "FILE")]
    pcap: Option<PathBuf>,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

fn percentage(text: &str) -> Result<f64, &'static str> {
    let number = text.trim().trim_end_matches('%').trim().parse().ok();
    (number.filter(|number| (0.0..=100.0).contains(number)))
        .ok_or("give a percentage from 0 to 100, such as 0.5")
}

fn misuse(message: String) -> Error {
    Error::new(ErrorKind::InvalidInput, Step::Open, message)
}

/// `ANYRDMA_TRANSPORT` is left to the program, which may be one that reads it.
fn transport(global: &Global, profile: Option<&Profile>) -> Result<Transport> {
    let listed = global.transport.as_ref().filter(|it| !it.is_auto());
    let named = match listed.map(|it| (it, it.candidates())) {
        None => None,
        Some((_, &[one @ (Transport::UserRoce | Transport::UserIwarp)])) => Some(one),
        Some((listed, _)) => {
            return Err(misuse(format!(
                "a program runs on user-roce or on user-iwarp, not on {listed}"
            )));
        }
    };
    let Some(profile) = profile else {
        return Ok(named.unwrap_or(Transport::UserRoce));
    };
    let its = match profile.protocol {
        Protocol::Iwarp => Transport::UserIwarp,
        Protocol::Roce | Protocol::Infiniband => Transport::UserRoce,
    };
    match named.filter(|&named| named != its) {
        Some(named) => Err(misuse(format!("{profile} runs on {its}, not on {named}"))),
        None => Ok(its),
    }
}

/// Returns its full path, since the program may change its folder.
fn start_capture(path: &Path) -> Result<PathBuf> {
    let started = fs::write(path, tap::pcap_header()).and_then(|()| std::path::absolute(path));
    started.map_err(|error| {
        Error::from_io(
            Step::Open,
            format!("cannot write {}", path.display()),
            error,
        )
    })
}

/// Returns only if the program could not be started.
pub fn run(arguments: &Arguments, global: &Global) -> Result<Status> {
    let transport = transport(global, arguments.profile)?;
    let protocol = match (arguments.profile, transport) {
        (Some(profile), _) => profile.protocol,
        (None, Transport::UserIwarp) => Protocol::Iwarp,
        (None, _) => Protocol::Roce,
    };
    let stage = stage::prepare(protocol)?;
    let mut search_path = stage.libraries.into_os_string();
    if let Some(rest) = env::var_os("LD_LIBRARY_PATH").filter(|rest| !rest.is_empty()) {
        search_path.extend([":".into(), rest]);
    }
    let capture = arguments.pcap.as_deref().map(start_capture).transpose()?;

    let (program, rest) = (&arguments.command[0], &arguments.command[1..]);
    let mut command = Command::new(program);
    command.args(rest).env("LD_LIBRARY_PATH", search_path);
    for (name, value) in [
        (launch::SYSFS, Some(stage.sysfs.into())),
        (launch::TRANSPORT, Some(transport.name().into())),
        (launch::PROFILE, arguments.profile.map(|it| it.name.into())),
        (launch::LOSS, arguments.loss.map(|it| it.to_string().into())),
        (launch::CAPTURE, capture.map(OsString::from)),
    ] {
        match value {
            Some(value) => command.env(name, value),
            None => command.env_remove(name),
        };
    }
    let error = command.exec();
    output::complain(format_args!("cannot run {}: {error}", program.display()));
    Ok(match error.kind() {
        io::ErrorKind::NotFound => Status::NoSuchProgram,
        _ => Status::CannotStart,
    })
}
