//! A network namespace, and a user with no privilege in it or anywhere.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;

use tempfile::TempDir;

use crate::programs::{End, Pair};
use crate::support::{Launch, PROGRAM, Process, command};

pub const OWN: &str = "192.0.2.1";
pub const OWN_V6: &str = "2001:db8::1";
const UNSHARE: &str = "unshare --map-current-user --keep-caps --net";

/// Copies of the command and its library, since the checkout may be closed to that user.
pub fn install() -> TempDir {
    let (folder, program) = (open_folder(), Path::new(PROGRAM));
    for file in [
        program,
        &program.with_file_name("deps/libanyrdma_dropin.so"),
    ] {
        fs::copy(file, folder.path().join(file.file_name().unwrap())).unwrap();
    }
    folder
}

fn open_folder() -> TempDir {
    let folder = TempDir::new().unwrap();
    fs::set_permissions(&folder, Permissions::from_mode(0o777)).unwrap();
    folder
}

fn unprivileged(words: &str) -> Command {
    match rustix::process::geteuid().is_root() {
        true => command(&format!(
            "setpriv --reuid 65534 --regid 65534 --clear-groups {words}"
        )),
        false => command(words),
    }
}

pub struct Machine {
    /// The process that keeps the namespace, and its id.
    keeper: (Mutex<Process>, u32),
    folder: TempDir,
    pub installed: PathBuf,
}

impl Machine {
    pub fn is_possible() -> bool {
        let tools = "ibv_devinfo rping ib_send_bw qperf fio fi_pingpong tshark gcc";
        let script = format!(
            "PATH=$PATH:/usr/sbin; ip link add type veth; for it in {tools}; do command -v $it; done"
        );
        unprivileged(&format!("{UNSHARE} sh -ec"))
            .arg(script)
            .run()
            .code
            == Some(0)
    }

    pub fn new(installed: PathBuf) -> Self {
        let script = format!(
            "PATH=$PATH:/usr/sbin; ip link set lo up
            ip link add own up type veth peer name other; ip link set other up
            ip address add {OWN}/24 dev own; ip address add {OWN_V6}/64 dev own nodad
            echo ready; exec sleep 600"
        );
        let mut keeper = unprivileged(&format!("{UNSHARE} sh -ec"))
            .arg(script)
            .start();
        keeper.line("ready");
        let id = keeper.id();
        Self {
            keeper: (Mutex::new(keeper), id),
            folder: open_folder(),
            installed,
        }
    }

    /// A file in the folder where its programs run.
    pub fn file(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// In `words`, `anyrdma` is the copy.
    pub fn command(&self, words: &str) -> Command {
        let keeper = self.keeper.1;
        let mut command = unprivileged(&format!(
            "nsenter --target {keeper} --user --net --preserve-credentials"
        ));
        let path = format!("{}:/usr/bin:/usr/sbin:/bin:/sbin", self.installed.display());
        command
            .args(words.split_whitespace())
            .current_dir(&self.folder);
        command
            .env("PATH", path)
            .env("TMPDIR", self.folder.path())
            .env("HOME", self.folder.path());
        // cargo's leads to the checkout.
        command.env_remove("LD_LIBRARY_PATH");
        command
    }

    pub fn run(&self, flags: &str, words: &str) -> Command {
        self.command(&format!("anyrdma run {flags} -- {words}"))
    }

    /// Both ends, each under `anyrdma run` with these flags.
    #[track_caller]
    pub fn run_pair(&self, flags: &str, pair: &Pair, (host, port): (&str, u16)) {
        let command = |words: &str| self.run(flags, words);
        let end = || End {
            command: &command,
            device: "anyrdma0",
            gid: 0,
        };
        pair.run([end(), end()], (host, port), || false);
    }
}
