//! The blocking calls.

use std::ffi::{c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::sync::{Mutex, PoisonError};

use anyrdma::{Connection, Endpoint, OperationKind, Token};

use crate::arguments::{Outputs, deadline, items, output, required, start, text, zeroed_bytes};
use crate::domain::ConnectionDomain;
use crate::error::{Failure, Result, anyrdma_result, boundary};
use crate::event::{ANYRDMA_EVENT_COMPLETED, ANYRDMA_EVENT_ENDED, anyrdma_event};
use crate::info::{self, anyrdma_info};
use crate::loans::Loans;
use crate::memory::Regions;
use crate::operation::anyrdma_operation;
use crate::options::{self, anyrdma_farewell, anyrdma_offer, anyrdma_options};
use crate::table::Table;
use crate::worker;

static CLIENTS: Table<Client> = Table::new("client");

/// One outgoing connection whose calls block, for the simple case. It needs no worker.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct anyrdma_client {
    /// Opaque.
    id: u64,
}

struct Client {
    connection: Connection,
    /// Ends the handle that `info` has.
    _domain: ConnectionDomain,
    loans: Mutex<Loans>,
    /// The address of an `anyrdma_info` among the loans.
    info: usize,
}

/// Connects to `destination`, such as "10.0.0.1:7471" or "storage:7471". `transports` is as for
/// anyrdma_worker_new. It, `options` and `offer` may be NULL. The library posts the receives. After a
/// reject, anyrdma_last_error has the peer's reason and data.
///
/// Ownership: yours, until anyrdma_client_free. Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyrdma_client_connect(
    transports: *const c_char,
    destination: *const c_char,
    options: *const anyrdma_options,
    offer: *const anyrdma_offer,
    timeout_ms: c_int,
    client: Option<&mut MaybeUninit<anyrdma_client>>,
) -> anyrdma_result {
    boundary(|| {
        let (client, deadline) = (output("client", client)?, deadline(timeout_ms));
        // SAFETY: the header's rules.
        let (transports, destination, options, offer) = unsafe {
            (
                worker::transports(transports)?,
                text("destination", destination)?,
                options::options(options)?,
                options::offer(offer)?,
            )
        };
        if options.own_receives || options.shared_receives.is_some() {
            return Err(
                Failure::invalid("a client's receives are the library's").with_fix("use a worker")
            );
        }
        let connection =
            Endpoint::new(transports)?.connect(destination, &options, &offer, deadline)?;
        let (mut domain, mut loans) = (ConnectionDomain::default(), Loans::default());
        let info = info::lend(
            connection.info(),
            domain.handle(connection.info())?,
            &mut loans,
        );
        let id = CLIENTS.insert(Client {
            connection,
            _domain: domain,
            loans: Mutex::new(loans),
            info: info.expose_provenance(),
        })?;
        client.write(anyrdma_client { id });
        Ok(())
    })
}

/// Gives what is known of the connection: the peer's private data, the capabilities and the domain, say.
///
/// Ownership: lent until anyrdma_client_free. Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn anyrdma_client_info(
    client: anyrdma_client,
    info: Option<&mut MaybeUninit<*const anyrdma_info>>,
) -> anyrdma_result {
    boundary(|| {
        let address = CLIENTS.read(client.id)?.info;
        output("info", info)?.write(std::ptr::with_exposed_provenance(address));
        Ok(())
    })
}

/// Sends a copy of a message, and waits for its completion. After a timeout it may still arrive.
///
/// Ownership: keeps nothing, and the bytes need no registration. Threads: any, and several at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyrdma_client_send(
    client: anyrdma_client,
    data: *const c_void,
    length: usize,
    timeout_ms: c_int,
) -> anyrdma_result {
    boundary(|| {
        // SAFETY: the header's rules.
        let data = unsafe { items("data", data.cast(), length) }?;
        Ok(client.connection()?.send(data, deadline(timeout_ms))?)
    })
}

/// Waits for the next message, and copies it to `buffer`. `done` gets its length and any immediate data.
/// So that no message is cut short, `capacity` must reach the receive_size, which is 4096 by default.
/// After the last message it fails with the cause of the connection's end.
///
/// Ownership: keeps nothing, and the bytes need no registration. Threads: any, and several at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyrdma_client_receive(
    client: anyrdma_client,
    buffer: *mut c_void,
    capacity: usize,
    timeout_ms: c_int,
    done: *mut anyrdma_event,
) -> anyrdma_result {
    boundary(|| {
        // SAFETY: the header's rules.
        let (connection, mut done) = (client.connection()?, unsafe { Outputs::new(done, 1) }?);
        start("buffer", buffer.cast::<u8>(), capacity)?;
        let (id, size) = (connection.info().id, connection.info().granted.receive_size);
        if capacity < size {
            let message =
                format!("the buffer has {capacity} bytes, below the receive size of {size}");
            return Err(Failure::invalid(message));
        }
        let message = connection.receive(deadline(timeout_ms))?;
        let length = message.len().min(capacity);
        // SAFETY: the header's rules, for no more than the capacity.
        unsafe { zeroed_bytes("buffer", buffer.cast(), length) }?
            .copy_from_slice(&message[..length]);
        let event = anyrdma_event::new(ANYRDMA_EVENT_COMPLETED, id);
        done.push(event.of(message.token(), OperationKind::Receive, message.transfer()));
        Ok(())
    })
}

/// Posts any operation but a receive, and waits for its completion, which `done` gets.
///
/// Ownership: as for anyrdma_post. After a timeout the bytes stay the library's until the client has
/// been disconnected and freed. Threads: any, and several at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyrdma_client_perform(
    client: anyrdma_client,
    operation: *const anyrdma_operation,
    timeout_ms: c_int,
    done: *mut anyrdma_event,
) -> anyrdma_result {
    boundary(|| {
        let connection = client.connection()?;
        // SAFETY: the header's rules.
        let (token, operation, mut done) = unsafe {
            let given = required(operation)?;
            let operation = given.get(&mut Regions::default())?;
            (Token(given.token), operation, Outputs::new(done, 1)?)
        };
        let kind = operation.kind();
        let (transfer, memory) = connection.perform(operation, deadline(timeout_ms))?;
        let event = anyrdma_event::new(ANYRDMA_EVENT_COMPLETED, connection.info().id);
        done.push(event.of(token, kind, &transfer).with_memory(memory)?);
        Ok(())
    })
}

/// Finishes what was posted, delivers `farewell` and ends the connection, within the timeout whatever
/// the peer does. `end` gets the ANYRDMA_EVENT_ENDED, which says how far that got. It and `farewell`
/// may be NULL. If the data is refused, the connection stays open.
///
/// Ownership: the error in `end` is lent until anyrdma_client_free. Threads: any. It wakes those that
/// wait in other calls.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyrdma_client_disconnect(
    client: anyrdma_client,
    farewell: *const anyrdma_farewell,
    timeout_ms: c_int,
    end: *mut anyrdma_event,
) -> anyrdma_result {
    boundary(|| {
        let wanted = usize::from(!end.is_null());
        // SAFETY: the header's rules.
        let (farewell, mut end) =
            unsafe { (options::farewell(farewell)?, Outputs::new(end, wanted)?) };
        let ended = (client.connection()?).disconnect_with(&farewell, deadline(timeout_ms))?;
        let client = CLIENTS.read(client.id)?;
        let mut loans = client.loans.lock().unwrap_or_else(PoisonError::into_inner);
        end.push(
            anyrdma_event::new(ANYRDMA_EVENT_ENDED, ended.connection).with_end(ended, &mut loans),
        );
        Ok(())
    })
}

/// Frees a client. If it is still connected, what was sent is delivered in the background.
///
/// Ownership: ends the handle and the client's loans. Threads: any. Calls that are under way go on.
#[unsafe(no_mangle)]
pub extern "C" fn anyrdma_client_free(client: anyrdma_client) -> anyrdma_result {
    boundary(|| CLIENTS.remove(client.id).map(drop))
}

impl anyrdma_client {
    /// A clone, so that no lock is held while a call waits.
    fn connection(self) -> Result<Connection> {
        Ok(CLIENTS.read(self.id)?.connection.clone())
    }
}
