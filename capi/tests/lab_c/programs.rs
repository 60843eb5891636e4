//! Building C programs as a user does: outside the checkout, with pkg-config alone.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyrdma::Transport;

use crate::support::{output, shell};

const PACKAGE: &str = env!("CARGO_MANIFEST_DIR");

#[derive(Clone, Copy, Debug)]
pub enum Language {
    C11,
    Cpp17,
}

/// Names a folder that is kept, so that the lab can run what this machine has built.
const KEPT: &str = "ANYRDMA_TEST_C_PROGRAMS";

/// A folder with the library as it is installed, and the programs that are built against it.
pub struct Prefix(PathBuf);

impl Prefix {
    pub fn new() -> Self {
        let own = || std::env::temp_dir().join(format!("anyrdma-c-{}", std::process::id()));
        let folder = std::env::var_os(KEPT).map_or_else(own, PathBuf::from);
        if folder.join("samples.h").exists() {
            return Self(folder);
        }
        fs::create_dir_all(folder.join("lib")).unwrap();
        let built = std::env::current_exe()
            .unwrap()
            .with_file_name("libanyrdma_c.so");
        for name in ["lib/libanyrdma.so", "lib/libanyrdma.so.0"] {
            symlink(&built, folder.join(name)).unwrap();
        }
        symlink(format!("{PACKAGE}/include"), folder.join("include")).unwrap();
        let description = include_str!("../../anyrdma.pc.in")
            .replace("@PREFIX@", folder.to_str().unwrap())
            .replace("@VERSION@", env!("CARGO_PKG_VERSION"));
        fs::write(folder.join("anyrdma.pc"), description).unwrap();
        fs::write(folder.join("samples.h"), samples()).unwrap();
        Self(folder)
    }

    /// Runs the program of a source file, which is built the first time. C++ has AddressSanitizer.
    /// C runs under valgrind, except in the lab, where that would take three minutes.
    pub fn command(&self, source: &str, language: Language, transport: Transport) -> Command {
        let program = self
            .0
            .join(format!("{}-{language:?}", source.replace('/', "-")));
        if !program.exists() {
            self.build(source, language, &program);
        }
        let mut command = Command::new(&program);
        if matches!(language, Language::C11) && !in_lab() && has("valgrind") {
            command = Command::new("valgrind");
            // Optimised Rust compares the payload of a `None` before its tag, so only addresses are checked.
            command.args([
                "--quiet",
                "--error-exitcode=99",
                "--undef-value-errors=no",
                "--vgdb=no",
            ]);
            command.args([
                "--fair-sched=yes",
                "--leak-check=full",
                "--errors-for-leak-kinds=definite",
            ]);
            command.args(["--show-leak-kinds=definite"]).arg(&program);
        }
        command.env("ANYRDMA_TRANSPORT", transport.name());
        command
    }

    fn build(&self, source: &str, language: Language, program: &Path) {
        let folder = self.0.display();
        let flags = shell(&format!(
            "PKG_CONFIG_PATH='{folder}' pkg-config --cflags --libs anyrdma"
        ));
        let (compiler, dialect) = match language {
            Language::C11 => ("cc", &["-xc", "-std=c11"][..]),
            // With the address randomisation of recent kernels, a PIE can land on GCC 12's sanitizer.
            Language::Cpp17 => (
                "c++",
                &["-xc++", "-std=c++17", "-fsanitize=address", "-no-pie"][..],
            ),
        };
        output(
            Command::new(compiler)
                .current_dir(&self.0)
                .args(dialect)
                .args([
                    "-Wall",
                    "-Wextra",
                    "-Wpedantic",
                    "-Werror",
                    "-pthread",
                    "-I.",
                    "-o",
                ])
                .args([program, &Path::new(PACKAGE).join(source)])
                .args(flags.split_whitespace()),
        );
    }
}

impl Drop for Prefix {
    fn drop(&mut self) {
        if std::env::var_os(KEPT).is_none() {
            let _ = fs::remove_dir_all(&self.0);
        }
    }
}

pub fn in_lab() -> bool {
    std::env::var_os("ANYRDMA_LAB").is_some()
}

/// `scripts/test` installs every tool, and there a missing one is a failure.
pub fn has(tool: &str) -> bool {
    let path = std::env::var_os("PATH").unwrap_or_default();
    std::env::var_os("ANYRDMA_REQUIRE_TOOLS").is_some()
        || std::env::split_paths(&path).any(|folder| folder.join(tool).exists())
}

/// Every block of C in the README and the manual.
fn samples() -> String {
    let root = Path::new(PACKAGE).join("..");
    let pages = fs::read_dir(root.join("docs"))
        .unwrap()
        .map(|it| it.unwrap().path());
    let mut samples = String::new();
    for page in pages.chain([root.join("README.md")]) {
        if page.extension().is_some_and(|it| it == "md") {
            let text = fs::read_to_string(page).unwrap();
            let blocks = text.split("```c\n").skip(1);
            samples.extend(blocks.filter_map(|block| block.split("```").next()));
        }
    }
    samples
}
