//! The ports that a worker has, and its choice among them.

use std::ffi::c_char;
use std::mem::MaybeUninit;
use std::ptr::null;

use anyrdma::{Device, Options};

use crate::arguments::{output, text};
use crate::capabilities::{self, anyrdma_capabilities};
use crate::error::{Failure, anyrdma_error, anyrdma_result};
use crate::loans::Loans;
use crate::options::{self, anyrdma_options};
use crate::worker::anyrdma_worker;

/// One port of one device. A userspace transport has a single one. The library lends it.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct anyrdma_device {
    /// The next in the list, or NULL.
    next: *const anyrdma_device,
    /// The transport that drives it, such as "roce".
    transport: *const c_char,
    /// Its name, such as "mlx5_0".
    name: *const c_char,
    /// Why it cannot be used, with the fix; or NULL.
    problem: *const anyrdma_error,
    /// What a connection with your options can do on it, if the peer has the same ones.
    capabilities: *const anyrdma_capabilities,
    /// The port, counted from 1.
    port: u8,
}

/// Lists the ports of a worker's transports, unusable ones included. With none, `first` becomes NULL.
/// `options` may be NULL.
///
/// Ownership: a loan of the worker's. Threads: the worker's turn.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyrdma_devices(
    worker: anyrdma_worker,
    options: *const anyrdma_options,
    first: Option<&mut MaybeUninit<*const anyrdma_device>>,
) -> anyrdma_result {
    worker.call(|state| {
        let first = output("first", first)?.write(null());
        // SAFETY: the header's rules.
        let options = unsafe { options::options(options) }?;
        for device in state.worker.devices().iter().rev() {
            *first = lend(device, &options, *first, &mut state.ledger.loans);
        }
        Ok(())
    })
}

/// Gives the port that would carry a connection to `destination`, from local facts alone. If there is
/// none, the error says why. `options` may be NULL.
///
/// Ownership: a loan of the worker's. Threads: the worker's turn.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyrdma_choose(
    worker: anyrdma_worker,
    destination: *const c_char,
    options: *const anyrdma_options,
    device: Option<&mut MaybeUninit<*const anyrdma_device>>,
) -> anyrdma_result {
    worker.call(|state| {
        let device = output("device", device)?;
        // SAFETY: the header's rules.
        let (destination, options) = unsafe {
            (
                text("destination", destination)?,
                options::options(options)?,
            )
        };
        let choice = state.worker.choose(&destination.parse()?, &options)?;
        device.write(lend(
            &choice.device,
            &options,
            null(),
            &mut state.ledger.loans,
        ));
        Ok(())
    })
}

fn lend(
    device: &Device,
    options: &Options,
    next: *const anyrdma_device,
    loans: &mut Loans,
) -> *const anyrdma_device {
    let problem = device.problem.clone().map(Failure::from);
    let lent = anyrdma_device {
        next,
        transport: loans.text(device.transport),
        name: loans.text(&device.name),
        problem: problem.map_or(null(), |problem| problem.lend(loans)),
        capabilities: capabilities::lend(&device.capabilities(options), loans),
        port: device.port,
    };
    loans.value(lent)
}
