//! Measures anyrdma beside its peers. `scripts/compare` installs those, and builds and runs this.

mod c;
mod counts;
mod dropin;
mod host;
mod lab;
mod memory;
mod null;
mod row;

use std::alloc::System;
use std::fs;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use anyrdma_benchmarks::chart::chart;
use anyrdma_benchmarks::comparison::Comparison;
use anyrdma_benchmarks::table::table;
use clap::Parser;
use rustix::process::{Resource, geteuid, getrlimit, setrlimit};
use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};

use self::row::{Method, Place, Row};

#[global_allocator]
static HEAP: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

const LAB: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../conformance/lab");

/// Runs anyrdma and its peers in turn, and prints each ratio beside its target.
#[derive(Parser)]
struct Arguments {
    /// Run only the rows whose names contain one of these
    #[arg(value_name = "ROW")]
    patterns: Vec<String>,
    /// Name the rows, and run nothing
    #[arg(long)]
    list: bool,
    #[command(flatten)]
    method: Method,
    /// Replace the first table of this Markdown file, and draw the chart beside it
    #[arg(long, value_name = "FILE")]
    page: Option<PathBuf>,
    /// Keep the figures of every round here, as JSON
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
    /// Report figures that were saved, and run nothing
    #[arg(long, value_name = "FILE", conflicts_with_all = ["patterns", "save"])]
    load: Option<PathBuf>,
    /// Measure right here, and print a line of JSON for each comparison
    #[arg(long, hide = true)]
    inside: bool,
    /// Do the work that callgrind counts, on `siw`, on the `null` device, or on that from `c`
    #[arg(long, hide = true)]
    counted: Option<String>,
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    match arguments.counted.as_deref() {
        Some("null") => return null::work(),
        Some("c") => return c::work(),
        Some(_) => return counts::work(),
        None => {}
    }
    let rows = select(&arguments.patterns)?;
    if arguments.list {
        rows.iter().for_each(|row| println!("{}", row.name));
        return Ok(());
    }
    if arguments.inside {
        return measure(&rows, arguments.method);
    }

    let (mut comparisons, mut outcome) = (Vec::new(), Ok(()));
    if let Some(file) = &arguments.load {
        comparisons = serde_json::from_str(&read(file)?)
            .with_context(|| format!("{} has no saved figures", file.display()))?;
    } else {
        // Saved as they come, so that a run that is cut short leaves what it had.
        let mut keep = |comparison| {
            comparisons.push(comparison);
            let json = serde_json::to_string(&comparisons)?;
            arguments
                .save
                .iter()
                .try_for_each(|file| write(file, &json))
        };
        for place in [Place::Host, Place::Lab] {
            outcome = outcome.and(visit(place, &rows, arguments.method, &mut keep));
        }
    }
    print!("{}", table(&comparisons));
    outcome?;
    arguments
        .page
        .map_or(Ok(()), |page| publish(&page, &comparisons))
}

fn select(patterns: &[String]) -> Result<Vec<Row>> {
    let mut rows: Vec<_> = [
        null::rows(),
        c::rows(),
        host::rows(),
        memory::rows(),
        dropin::rows(),
        lab::rows(),
    ]
    .into_iter()
    .flatten()
    .collect();
    let is_known = |pattern: &&String| rows.iter().any(|row| row.name.contains(*pattern));
    if let Some(pattern) = patterns.iter().find(|pattern| !is_known(pattern)) {
        bail!("no row is called {pattern:?}; --list names them");
    }
    rows.retain(|row| patterns.is_empty() || patterns.iter().any(|it| row.name.contains(it)));
    Ok(rows)
}

/// Has this program measure the rows of one place, on a network of their own: the peers' servers
/// listen on every address.
fn visit(
    place: Place,
    rows: &[Row],
    method: Method,
    mut keep: impl FnMut(Comparison) -> Result<()>,
) -> Result<()> {
    let mut rows = rows.iter().filter(|row| row.place == place).peekable();
    if rows.peek().is_none() {
        return Ok(());
    }
    let mut command;
    match place {
        Place::Host => {
            command = Command::new("unshare");
            command.args((!geteuid().is_root()).then_some("--map-root-user"));
            command.args(["--net", "sh", "-c"]);
            command.args([
                r#"PATH=$PATH:/usr/sbin; ip link set lo up && exec "$@""#,
                "sh",
            ]);
        }
        Place::Lab => {
            command = Command::new(format!("{LAB}/run"));
            command.args(["sh", "-c", r#""$0/roce-namespace" up && exec "$@""#, LAB]);
        }
    }
    let mut child = command
        .arg(std::env::current_exe()?)
        .args(["--inside", "--rounds", &method.rounds.to_string()])
        .args(method.profile.then_some("--profile"))
        .args(rows.map(|row| &row.name))
        .stdout(Stdio::piped())
        .spawn()
        .with_context(|| format!("cannot start {command:?}"))?;
    for line in BufReader::new(child.stdout.take().context("no output")?).lines() {
        keep(serde_json::from_str(&line?)?)?;
    }
    ensure!(child.wait()?.success(), "not every row could be measured");
    Ok(())
}

fn measure(rows: &[Row], method: Method) -> Result<()> {
    let mut descriptors = getrlimit(Resource::Nofile);
    descriptors.current = descriptors.maximum;
    setrlimit(Resource::Nofile, descriptors)?;
    let mut failures = 0;
    for row in rows {
        let started = std::time::Instant::now();
        match (row.run)(method) {
            Ok(comparisons) => {
                eprintln!("{} took {:.0?}", row.name, started.elapsed());
                for comparison in comparisons {
                    println!("{}", serde_json::to_string(&comparison)?);
                }
            }
            Err(error) => {
                eprintln!("{} failed: {error:#}", row.name);
                failures += 1;
            }
        }
    }
    ensure!(failures == 0, "{failures} of {} rows failed", rows.len());
    Ok(())
}

fn publish(page: &Path, comparisons: &[Comparison]) -> Result<()> {
    let text = read(page)?;
    let (before, rest) = text.split_once("\n|").context("the page has no table")?;
    let after = rest.split_once("\n\n").map_or("", |(_, after)| after);
    write(page, &format!("{before}\n{}\n{after}", table(comparisons)))?;
    write(&page.with_extension("svg"), &chart(comparisons))
}

fn read(file: &Path) -> Result<String> {
    fs::read_to_string(file).with_context(|| format!("cannot read {}", file.display()))
}

fn write(file: &Path, text: &str) -> Result<()> {
    fs::write(file, text).with_context(|| format!("cannot write {}", file.display()))
}
