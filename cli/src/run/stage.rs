//! The folder that a program under `anyrdma run` takes its libraries and its device's files from.
//!
//! Nothing is left to remove it once the program has started. So it is named by its contents, and later runs
//! use it again.

use std::fs::{self, DirBuilder};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::{env, io, process};

use anyrdma::{Error, ErrorKind, Result, Step};
use anyrdma_profiles::Protocol;
use anyrdma_userspace::launch::{self, DEVICE};

const LIBRARY: &str = "libanyrdma_dropin.so";
const NAMES: [&str; 4] = [
    "libibverbs.so.1",
    "librdmacm.so.1",
    "libibverbs.so",
    "librdmacm.so",
];

pub struct Stage {
    pub libraries: PathBuf,
    pub sysfs: PathBuf,
}

pub fn prepare(protocol: Protocol) -> Result<Stage> {
    let (library, files) = (find_library()?, device_files(protocol));
    let name = BuildHasherDefault::<DefaultHasher>::default().hash_one((&library, &files));
    let home = env::temp_dir().join(format!(
        "anyrdma-run-{}",
        rustix::process::geteuid().as_raw()
    ));
    let prepare = || {
        let folder = own_folder(&home)?.join(format!("{name:016x}"));
        let (libraries, sysfs) = (folder.join("lib"), folder.join("sys"));
        for path in NAMES
            .map(|name| libraries.join(name))
            .iter()
            .filter(|it| !it.exists())
        {
            put(path, |draft| symlink(&library, draft))?;
        }
        for (path, text) in &files {
            let path = sysfs.join("class").join(path);
            if !path.exists() {
                put(&path, |draft| fs::write(draft, format!("{text}\n")))?;
            }
        }
        io::Result::Ok(Stage { libraries, sysfs })
    };
    prepare().map_err(|error| {
        let message = format!("cannot use {}: {error}", home.display());
        Error::new(ErrorKind::Other, Step::Open, message)
            .with_fix("set TMPDIR to a folder of your own")
    })
}

/// It lies beside the command in cargo's target folder, and under `lib` in a prefix.
fn find_library() -> Result<PathBuf> {
    let command = env::current_exe()
        .map_err(|error| Error::from_io(Step::Open, "cannot find this command", error))?;
    let folder = command.parent().unwrap_or(&command);
    let mut places = ["deps", ".", "../lib/anyrdma"].into_iter();
    let found = places.find_map(|place| folder.join(place).join(LIBRARY).canonicalize().ok());
    found.ok_or_else(|| {
        let message = format!(
            "{LIBRARY} is not in {}, nor in ../lib/anyrdma from there",
            folder.display()
        );
        Error::new(ErrorKind::Unsupported, Step::Open, message).with_fix(
            "in a checkout, run scripts/install PREFIX, or cargo build --release --workspace",
        )
    })
}

/// Code is loaded from it, so nobody else may have made it or be able to write to it.
fn own_folder(path: &Path) -> io::Result<PathBuf> {
    DirBuilder::new().recursive(true).mode(0o755).create(path)?;
    let (found, path) = (fs::symlink_metadata(path)?, path.canonicalize()?);
    if !found.is_dir()
        || found.uid() != rustix::process::geteuid().as_raw()
        || found.mode() & 0o022 != 0
    {
        return Err(io::Error::other("another user owns it, or can write to it"));
    }
    if path.to_string_lossy().contains([':', ';', '$']) {
        return Err(io::Error::other(
            "LD_LIBRARY_PATH cannot name a path with : ; or $",
        ));
    }
    Ok(path)
}

/// Makes a file whole before it has its name, since other runs may be doing the same.
fn put(path: &Path, make: impl FnOnce(&Path) -> io::Result<()>) -> io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    DirBuilder::new()
        .recursive(true)
        .mode(0o755)
        .create(folder)?;
    let draft = folder.join(format!(
        ".{}-{:x}",
        process::id(),
        anyrdma_runtime::random()
    ));
    make(&draft).and_then(|()| fs::rename(&draft, path))
}

/// What Linux would show of the device under `/sys/class`.
fn device_files(protocol: Protocol) -> Vec<(String, String)> {
    let (node, link, gid_type) = match protocol {
        Protocol::Infiniband => ("1: CA", "InfiniBand", "IB/RoCE v1"),
        Protocol::Roce => ("1: CA", "Ethernet", "RoCE v2"),
        Protocol::Iwarp => ("4: RNIC", "Ethernet", "IB/RoCE v1"),
    };
    let port =
        |file: &str, text: &str| (format!("infiniband/{DEVICE}/ports/1/{file}"), text.into());
    let mut files = vec![
        ("misc/rdma_cm/abi_version".into(), "4".into()),
        ("infiniband_verbs/uverbs0/ibdev".into(), DEVICE.into()),
        (format!("infiniband/{DEVICE}/node_type"), node.into()),
        port("state", "4: ACTIVE"),
        port("link_layer", link),
    ];
    for (index, entry) in launch::gid_table().iter().enumerate() {
        let groups = launch::gid(entry.address.ip())
            .segments()
            .map(|it| format!("{it:04x}"));
        files.extend([
            port(&format!("gids/{index}"), &groups.join(":")),
            port(&format!("gid_attrs/types/{index}"), gid_type),
            port(&format!("gid_attrs/ndevs/{index}"), &entry.interface),
        ]);
    }
    files
}
