//! Running a server and a client, each a program.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::End;

const PATIENCE: Duration = Duration::from_secs(120);

/// A command whose arguments have no spaces in them.
pub(super) fn command(line: &str) -> Command {
    let mut words = line.split_whitespace();
    let mut command = Command::new(words.next().unwrap_or_default());
    command.args(words);
    command
}

/// Runs a command to its end, and returns what it printed.
pub(super) fn output(command: &mut Command) -> Result<String> {
    let output = Command::new("timeout")
        .arg(PATIENCE.as_secs().to_string())
        .arg(command.get_program())
        .args(command.get_args())
        .output()
        .context("cannot run timeout")?;
    let [printed, complaint] =
        [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    ensure!(
        output.status.success(),
        "{command:?} ended with {}:\n{printed}{complaint}",
        output.status
    );
    Ok(printed.into_owned())
}

/// A program that is killed when this is dropped.
pub(super) struct Server(Child);

impl Server {
    pub(super) fn start(command: &mut Command) -> Result<Self> {
        let child = End::Server.pinned(|| {
            Ok(command
                .stdout(Stdio::piped())
                .stderr(Stdio::null())
                .spawn()?)
        });
        child
            .map(Self)
            .with_context(|| format!("cannot start {command:?}"))
    }

    pub(super) fn first_line(&mut self) -> Result<String> {
        let mut line = String::new();
        BufReader::new(self.0.stdout.as_mut().context("no output")?).read_line(&mut line)?;
        Ok(line)
    }

    /// Waits until `probe` prints a listener.
    pub(super) fn listens(mut self, probe: &mut Command) -> Result<Self> {
        let started = Instant::now();
        let is_listener =
            |printed: String| printed.contains("LISTEN") || printed.contains("UNCONN");
        while !is_listener(output(probe)?) {
            let is_alive = self.0.try_wait()?.is_none();
            ensure!(
                is_alive && started.elapsed() < PATIENCE,
                "the server never showed in {probe:?}"
            );
            thread::sleep(Duration::from_millis(20));
        }
        Ok(self)
    }

    /// Runs the client, and returns what that printed.
    pub(super) fn serve(self, client: &mut Command) -> Result<String> {
        End::Client.pinned(|| output(client))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // Both fail only if it has gone already.
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
