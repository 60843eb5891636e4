//! The library as a program that calls `dlopen` finds it. `cli`'s `run` and `lab_run` test the rest, and
//! count on this target to have it built.

use std::ffi::{CStr, c_char, c_int, c_void};

#[test]
fn it_lists_one_device() {
    type List = unsafe extern "C" fn(*mut c_int) -> *const *mut c_void;
    type Name = unsafe extern "C" fn(*mut c_void) -> *const c_char;
    let path = std::env::current_exe()
        .unwrap()
        .with_file_name("libanyrdma_dropin.so");
    let mut count = 0;
    // SAFETY: the library is ours, and these are the functions' types and uses in libibverbs.
    unsafe {
        let library = libloading::Library::new(path).unwrap();
        let devices = library.get::<List>(b"ibv_get_device_list").unwrap()(&raw mut count);
        assert_eq!(count, 1);
        let name = library.get::<Name>(b"ibv_get_device_name").unwrap()(*devices);
        assert_eq!(CStr::from_ptr(name), c"anyrdma0");
        assert!(devices.add(1).read().is_null());
    }
}
