//! What stands behind the symbols that have no function of their own. `symbols.txt` says which is whose.

use std::ffi::{c_int, c_void};

use super::boundary::*;
use crate::failure::Errno;

/// The vendors' libraries read it.
#[unsafe(export_name = "anyrdma_dropin_verbs_allow_disassociate_destroy")]
static ALLOW_DISASSOCIATE_DESTROY: bool = false;

exports! {
    fn errno() -> Code { Err(Errno::OPNOTSUPP.into()) }
    fn minus_one() -> isize { finish::<()>("", Err(Errno::OPNOTSUPP.into())); Ok(-1) }
    fn null() -> *mut c_void { Err(Errno::OPNOTSUPP.into()) }
    /// For what there is no need to do, such as guarding against `fork`, and for answers that are 0.
    fn zero() -> c_int { Ok(0) }
}
