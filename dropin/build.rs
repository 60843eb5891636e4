//! Gives the library the names and symbol versions of rdma-core's two.
//!
//! The functions are compiled under other names, since rustc exports each without a version. Its list and
//! ours can be combined only by lld, which comes with the toolchain.

use std::collections::BTreeMap;
use std::error::Error;
use std::path::Path;
use std::process::Command;
use std::{env, fs};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=symbols.txt");
    let link = |argument: &str| println!("cargo::rustc-link-arg-cdylib={argument}");
    let mut versions = BTreeMap::<_, String>::new();
    for group in include_str!("symbols.txt").split("\n\n").skip(1) {
        let mut words = group.split_whitespace();
        let (version, behind) = words.next().zip(words.next()).ok_or("an empty group")?;
        for symbol in words {
            let function = if behind == "own" { symbol } else { behind };
            link(&format!("-Wl,--defsym={symbol}=anyrdma_dropin_{function}"));
            *versions.entry(version).or_default() += &format!("{symbol}; ");
        }
    }
    let script = Path::new(&env::var("OUT_DIR")?).join("versions.map");
    let node = |(version, symbols)| format!("{version} {{ global: {symbols}}};\n");
    fs::write(&script, String::from_iter(versions.into_iter().map(node)))?;
    link("-Xlinker");
    link(&format!("--version-script={}", script.display()));
    // Its thread outlives any `dlclose`.
    link("-Wl,-soname,libibverbs.so.1,-z,nodelete");

    let mut rustc = Command::new(env::var("RUSTC")?);
    let sysroot = String::from_utf8(rustc.args(["--print", "sysroot"]).output()?.stdout)?;
    let host = env::var("HOST")?;
    link(&format!(
        "-B{}/lib/rustlib/{host}/bin/gcc-ld",
        sysroot.trim()
    ));
    link("-fuse-ld=lld");
    Ok(())
}
