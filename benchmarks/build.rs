//! Compiles the C loop, as a user's program is: apart from the library, so nothing is inlined.

fn main() {
    println!("cargo::rerun-if-changed=src/compare/c.c");
    println!("cargo::rerun-if-changed=../capi/include/anyrdma.h");
    #[cfg(feature = "measure")]
    cc::Build::new()
        .file("src/compare/c.c")
        .include("../capi/include")
        .opt_level(2)
        .warnings_into_errors(true)
        .compile("loop");
}
