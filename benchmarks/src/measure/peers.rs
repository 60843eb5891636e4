//! Other projects' benchmarks: how each is run, and how its output is read.

use std::net::IpAddr;
use std::process::Command;
use std::sync::atomic::{AtomicU16, Ordering};

use anyhow::{Context, Result};
use anyrdma::Transport;

use super::process::{Server, command};
use super::program::anyrdma;
use crate::comparison::Unit;

/// perftest and UCX call this a MB.
const MEBIBYTE: f64 = 1.048_576;

const TCP_LISTENER: &str = "ss -Hlt sport = :PORT";
const RDMA_LISTENER: &str = "rdma resource show cm_id src-port PORT";

/// Runs `server` until `probe` shows it, and then `client`. In each, `PORT` stands for a new port.
fn pair(server: &str, probe: &str, client: &str) -> Result<String> {
    launch_pair(|line| Ok(command(line)), [server, probe, client])
}

fn launch_pair(launch: impl Fn(&str) -> Result<Command>, lines: [&str; 3]) -> Result<String> {
    // Measurements have a network of their own, so only an earlier one could hold a port.
    static NEXT: AtomicU16 = AtomicU16::new(20_000);
    let port = NEXT.fetch_add(1, Ordering::Relaxed).to_string();
    let [server, probe, client] = lines.map(|line| line.replace("PORT", &port));
    Server::start(&mut launch(&server)?)?
        .listens(&mut launch(&probe)?)?
        .serve(&mut launch(&client)?)
}

/// `ucx_perftest` over TCP on loopback. It polls.
pub fn ucx(arguments: &str, unit: Unit) -> Result<f64> {
    const UCX: &str = "env UCX_TLS=tcp UCX_NET_DEVICES=lo UCX_LOG_LEVEL=error ucx_perftest -p PORT";
    let printed = pair(
        UCX,
        TCP_LISTENER,
        &format!("{UCX} 127.0.0.1 -f {arguments}"),
    )?;
    match unit {
        Unit::Microseconds => last_row(&printed, 1),
        Unit::MegabytesPerSecond => Ok(last_row(&printed, 5)? * MEBIBYTE),
        _ => last_row(&printed, 7),
    }
}

/// The mean of half a round trip of 64 bytes, by `fi_pingpong` over TCP on loopback. It polls.
pub fn libfabric(round_trips: usize) -> Result<f64> {
    let line = format!("fi_pingpong -p tcp -e msg -S 64 -I {round_trips}");
    last_row(
        &pair(
            &format!("{line} -B PORT"),
            TCP_LISTENER,
            &format!("{line} -P PORT 127.0.0.1"),
        )?,
        6,
    )
}

/// `qperf` over TCP on loopback, for a second. It sleeps, and its latency is a mean.
pub fn qperf(size: usize, unit: Unit) -> Result<f64> {
    let (test, scale) = match unit {
        Unit::Microseconds => ("tcp_lat", 1e3),
        _ => ("tcp_bw", 1e6),
    };
    let client = format!("qperf -lp PORT 127.0.0.1 -t 1 -uu -m {size} {test}");
    let printed = pair("qperf -lp PORT", TCP_LISTENER, &client)?;
    let figure = printed
        .split_once('=')
        .and_then(|(_, rest)| number(rest, 0));
    Ok(figure.with_context(|| format!("no figure in:\n{printed}"))? / scale)
}

/// One of perftest's programs, connected through rdma_cm as we are. It polls.
pub fn perftest(line: &str, host: IpAddr, unit: Unit) -> Result<f64> {
    let printed = pair(
        &format!("{line} -R -F -p PORT"),
        RDMA_LISTENER,
        &format!("{line} -R -F -p PORT {host}"),
    )?;
    perftest_figure(&printed, unit)
}

/// The same under `anyrdma run`, on loopback.
pub fn perftest_under(transport: Transport, line: &str, unit: Unit) -> Result<f64> {
    let launch = |line: &str| {
        let mut command = anyrdma(transport)?;
        command.args(["run", "--"]).args(line.split(' '));
        Ok(command)
    };
    let line = format!("{line} -R -F -p PORT");
    let listener = "ss -Hltun src 127.128.0.0/16 or sport = :PORT";
    let printed = launch_pair(launch, [&line, listener, &format!("{line} 127.0.0.1")])?;
    perftest_figure(&printed, unit)
}

fn perftest_figure(printed: &str, unit: Unit) -> Result<f64> {
    match unit {
        Unit::Microseconds => last_row(printed, 4),
        _ => Ok(last_row(printed, 3)? * MEBIBYTE),
    }
}

/// Connections a second by `cmtime`, over all its steps, with `count` at once.
pub fn cmtime(host: IpAddr, count: usize) -> Result<f64> {
    let printed = pair(
        &format!("cmtime -b {host} -p PORT -c {count}"),
        RDMA_LISTENER,
        &format!("cmtime -s {host} -p PORT -c {count}"),
    )?;
    let milliseconds =
        total_of_steps(&printed).with_context(|| format!("no steps in:\n{printed}"))?;
    Ok(count as f64 / milliseconds * 1e3)
}

fn total_of_steps(printed: &str) -> Option<f64> {
    let steps = printed
        .lines()
        .filter_map(|line| number(line.split_once(':')?.1, 0));
    steps.reduce(|sum, step| sum + step)
}

/// A column of the last line that starts with a number.
fn last_row(printed: &str, column: usize) -> Result<f64> {
    let row = printed.lines().rfind(|line| number(line, 0).is_some());
    row.and_then(|row| number(row, column))
        .with_context(|| format!("no figure in:\n{printed}"))
}

fn number(line: &str, column: usize) -> Option<f64> {
    line.split_whitespace().nth(column)?.parse().ok()
}
