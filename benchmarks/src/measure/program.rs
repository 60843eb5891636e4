//! Our own figures, from `anyrdma bench` between two processes.

use std::net::IpAddr;
use std::process::Command;

use anyhow::{Context, Result};
use anyrdma::Transport;
use serde_json::Value;

use super::process::Server;
use crate::comparison::Unit;

/// Starts the `anyrdma` that lies beside this program, where `transport` can work.
pub(super) fn anyrdma(transport: Transport) -> Result<Command> {
    // rxe holds RoCE's port in the lab's first namespace.
    let apart = transport == Transport::UserRoce && std::env::var_os("ANYRDMA_LAB").is_some();
    let mut command = Command::new(if apart { "nsenter" } else { "env" });
    command.args(apart.then_some("--net=/run/netns/user-roce"));
    command.arg(std::env::current_exe()?.with_file_name("anyrdma"));
    command.args(["-t", transport.name()]);
    Ok(command)
}

/// Runs one test, which `arguments` describe.
pub fn bench(transport: Transport, host: IpAddr, arguments: &str, unit: Unit) -> Result<f64> {
    let bench = |line: String| {
        let mut command = anyrdma(transport)?;
        command.args(format!("bench --json {line}").split(' '));
        anyhow::Ok(command)
    };
    let mut server = Server::start(&mut bench(format!("{host}:0 --listen"))?)?;
    let listening: Value = serde_json::from_str(&server.first_line()?).context("no server")?;
    let address = listening["address"]
        .as_str()
        .context("the server has no address")?;
    let report: Value =
        serde_json::from_str(&server.serve(&mut bench(format!("{address} {arguments}"))?)?)?;
    let (field, scale) = match unit {
        Unit::Microseconds => ("median_microseconds", 1.0),
        Unit::MegabytesPerSecond => ("bytes_per_second", 1e6),
        _ => ("per_second", 1.0),
    };
    let figure = report["results"][0][field].as_f64();
    Ok(figure.with_context(|| format!("no {field} in {report}"))? / scale)
}
