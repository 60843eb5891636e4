//! Names the shared library for the loader.

fn main() {
    // Every release keeps the ABI, so the number stays.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libanyrdma.so.0");
    // Its background thread and its exit handler must outlast a `dlclose`.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
}
