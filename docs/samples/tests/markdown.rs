//! Checks of every Markdown file in the checkout: its links resolve, and no Rust or C in it goes untested.

use std::fs;
use std::path::{Path, PathBuf};

fn root() -> PathBuf {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    root.canonicalize().unwrap()
}

fn pages_under(folder: &Path) -> Vec<PathBuf> {
    let mut pages = Vec::new();
    for entry in fs::read_dir(folder).unwrap().map(Result::unwrap) {
        let name = entry.file_name().to_string_lossy().into_owned();
        if name.ends_with(".md") {
            pages.push(entry.path());
        } else if entry.file_type().unwrap().is_dir() && name != "target" && !name.starts_with('.')
        {
            pages.extend(pages_under(&entry.path()));
        }
    }
    pages
}

/// A page, split into its prose and its blocks of code.
#[derive(Default)]
struct Page {
    prose: String,
    /// The line that opens each block, and the block's text.
    blocks: Vec<(String, String)>,
}

impl Page {
    fn read(path: &Path) -> Self {
        let (mut page, mut in_block) = (Self::default(), false);
        for line in fs::read_to_string(path).unwrap().split_inclusive('\n') {
            let trimmed = line.trim();
            if trimmed.starts_with("```") || trimmed.starts_with("~~~") {
                in_block = !in_block;
                if in_block {
                    page.blocks.push((trimmed.into(), String::new()));
                }
            } else if in_block {
                page.blocks.last_mut().unwrap().1 += line;
            } else {
                page.prose += line;
            }
        }
        page
    }

    /// The targets of its links, but for those to other sites.
    fn links(&self) -> impl Iterator<Item = &str> {
        (self.prose.split("](").skip(1))
            .filter_map(|rest| rest.split(')').next())
            .filter(|target| !target.contains("://"))
    }

    /// A heading's anchor is its text in lower case, without punctuation, and with hyphens for spaces.
    fn has_anchor(&self, anchor: &str) -> bool {
        let is_kept = |it: &char| it.is_alphanumeric() || "-_".contains(*it);
        let mut headings = self.prose.lines().filter(|line| line.starts_with('#'));
        headings.any(|heading| {
            let text = heading.trim_start_matches('#').trim().to_lowercase();
            (text.replace(' ', "-").chars().filter(is_kept)).eq(anchor.chars())
        })
    }
}

#[test]
fn every_relative_link_resolves() {
    let (mut count, mut broken) = (0, Vec::new());
    for path in pages_under(&root()) {
        for link in Page::read(&path).links() {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = match file {
                "" => path.clone(),
                _ => path.with_file_name(file),
            };
            count += 1;
            if !(target.exists() && (anchor.is_empty() || Page::read(&target).has_anchor(anchor))) {
                broken.push(format!("{}: {link}", path.display()));
            }
        }
    }
    assert!(count > 0, "no link was found");
    assert!(broken.is_empty(), "broken links:\n{}", broken.join("\n"));
}

#[test]
fn the_readme_lists_every_page() {
    let readme = Page::read(&root().join("README.md"));
    for path in pages_under(&root().join("docs")) {
        let is_listed = readme.links().any(|link| root().join(link) == path);
        assert!(is_listed, "the README has no link to {}", path.display());
    }
}

/// The tests take only blocks that are marked `rust` or `c`, and only from the README and `docs`.
#[test]
fn no_sample_escapes_the_tests() {
    let root = root();
    for path in pages_under(&root) {
        let is_built = path == root.join("README.md") || path.parent() == Some(&root.join("docs"));
        for (opening, code) in Page::read(&path).blocks {
            let language = opening.trim_start_matches(['`', '~', ' ']).to_lowercase();
            let place = format!("{}: the block\n{code}", path.display());
            assert!(!language.is_empty(), "{place}names no language");
            let is_rust = language == "rs"
                || language.starts_with("rust")
                || code.contains("anyrdma::")
                || code.lines().any(|line| line.starts_with("fn "));
            if is_rust {
                assert!(is_built && opening == "```rust", "{place}is not compiled");
                assert!(!code.contains("allow("), "{place}may never be called");
            }
            if ["c", "cpp", "c++", "h"].contains(&&*language) || code.contains("#include") {
                assert!(is_built && opening == "```c", "{place}is not compiled");
                // The compiler refuses an unused function only if it is static.
                let mut heads = code
                    .lines()
                    .filter(|line| line.starts_with(char::is_alphabetic));
                assert!(
                    heads.all(|it| it.starts_with("static ")),
                    "{place}may never be called"
                );
            }
        }
    }
}
