//! NFS over RDMA: `rpcrdma`, which speaks RFC 8166 with the private data of RFC 8797.

use std::ffi::{CStr, CString};
use std::thread::JoinHandle;
use std::time::Duration;
use std::{fs, io};

use anyrdma::{Connection, Feature, Listener, Negotiation, Options, Request, Roles};

use crate::guest::{self, Afterwards};
use crate::record::Field::{self, Big};
use crate::record::record;
use crate::scene::{Call, Scene, grant};
use crate::support::WAIT;
use crate::table::Column;

const MAGIC: (Field, u64) = (Big(0, 4), 0xf6ab_0e18);
const VERSION: (Field, u64) = (Big(4, 1), 1);
const TAKES_INVALIDATION: Field = Big(5, 1);

/// Whether the RPC message follows the header, or is in chunks.
const INLINE: u32 = 0;
const IN_CHUNKS: u32 = 1;

const NFS: u32 = 100_003;
const NULL: u32 = 0;
const COMPOUND: u32 = 1;
/// What follows the id in the reply to a call that was carried out.
const SUCCESS: [u32; 5] = [1, 0, 0, 0, 0];

const FOLDER: &str = "/run/ulps-nfs";

/// Sizes of 0 stand for messages of 1,024 bytes.
fn greeting(takes_invalidation: bool) -> Vec<u8> {
    let flag = (TAKES_INVALIDATION, takes_invalidation.into());
    record(8, &[MAGIC, VERSION, flag])
}

fn check_greeting(data: &[u8]) {
    for (field, expected) in [MAGIC, VERSION] {
        assert_eq!(field.of(data), expected);
    }
}

pub fn linux_serves(scene: &Scene) {
    guest::load("nfsd", &[]);
    guest::load("rpcrdma", &[]);
    fs::create_dir(FOLDER).unwrap();
    let control = |name| format!("{FOLDER}/{name}");
    let stop = || guest::write(control("threads"), "0\n");
    let _server = Afterwards(|| {
        stop();
        // SAFETY: the path is a C string that outlives the call.
        unsafe { libc::umount(CString::new(FOLDER).unwrap().as_ptr()) };
        fs::remove_dir(FOLDER).unwrap();
    });
    mount(c"nfsd", c"nfsd", String::new())
        .join()
        .unwrap()
        .unwrap();
    let port = scene.port(20049);
    // Version 3 needs rpcbind.
    guest::write(control("versions"), "-3\n");
    guest::write(control("portlist"), format!("rdma {port}\n"));
    guest::write(control("threads"), "1\n");

    let call = |options, takes_invalidation| Call {
        server: (scene.link.linux().v4, port).into(),
        options,
        data: greeting(takes_invalidation),
    };
    // The server needs to READ. Negotiation would keep one READ for itself.
    let no_reads = Options::new()
        .inbound_reads(0)
        .negotiation(Negotiation::Off);
    let rejection = scene.is_rejected(&call(no_reads, false));
    assert!(rejection.iter().all(|&byte| byte == 0), "{rejection:?}");
    scene.saw(Column::Reject, "yes");

    let connection = scene.connect(&call(Options::new(), false));
    check_greeting(connection.private_data());
    call_null(&connection, false);
    scene.disconnect(&connection);

    scene.reject_vendor_option_of_reply(&call(Options::new(), false));

    let invalidates = connection
        .capabilities()
        .supports(Feature::RemoteInvalidation);
    let connection = scene.connect(&call(Options::new(), invalidates));
    call_null(&connection, invalidates);
    scene.saw(Column::Request, "NULL");
    stop();
    scene.is_disconnected(&connection);
}

/// Has the server READ the call, and WRITE the reply in its place.
fn call_null(connection: &Connection, invalidates: bool) {
    let id = fastrand::u32(..);
    let call = bytes(&[&[id, 0, 2, NFS, 4, NULL], &[0; 4]]);
    let memory = grant(connection, &call, Roles::READ_SOURCE | Roles::WRITE_TARGET);
    let (key, address) = (memory.remote().key(), memory.remote().address());
    let segment = |length| [key.0, length as u32, (address >> 32) as u32, address as u32];
    let (read_list, write_list) = ([&[1, 0][..], &segment(call.len()), &[0]].concat(), [0]);
    let reply_chunk = |length| [&[1, 1][..], &segment(length)].concat();
    let header = [id, 1, 1, IN_CHUNKS];
    let request = bytes(&[&header, &read_list, &write_list, &reply_chunk(call.len())]);
    connection.send(&request, WAIT).unwrap();

    let reply = connection.receive(WAIT).unwrap();
    assert_eq!(reply.transfer().invalidated, invalidates.then_some(key));
    let (reply, expected) = (words(&reply), bytes(&[&[id], &SUCCESS]));
    assert_eq!([reply[0], reply[1], reply[3]], [id, 1, IN_CHUNKS]);
    assert_eq!(reply[6..], reply_chunk(expected.len()));
    assert_eq!(memory.revoke().unwrap()[..expected.len()], expected);
}

pub fn linux_connects(scene: &Scene) {
    const MINOR_VERSION_MISMATCH: u32 = 10021;
    guest::load("nfsv4", &[]);
    guest::load("rpcrdma", &[]);
    fs::create_dir(FOLDER).unwrap();
    let _folder = Afterwards(|| drop(fs::remove_dir(FOLDER)));
    let listener = scene.listen();
    let port = listener.address().port();
    let (ours, linux) = (scene.link.ours().v4, scene.link.linux().v4);
    let settings = format!("vers=4.1,proto=rdma,addr={ours},port={port},clientaddr={linux}");
    let mount = || mount(c"server:/", c"nfs4", settings.clone());

    // Under load, Linux may ask again before it reports a reject.
    let is_refused = |reject: &dyn Fn(Request)| {
        let mounting = mount();
        reject(listener.request(WAIT).unwrap());
        guest::eventually("the mount has failed", || {
            listener
                .request(Duration::from_millis(10))
                .map(reject)
                .is_err()
                && mounting.is_finished()
        });
        assert_eq!(guest::errno(mounting), libc::ECONNREFUSED);
    };
    is_refused(&|request| scene.reject(request, &[]));
    scene.saw(Column::Reject, "yes");
    is_refused(&|request| scene.reject_vendor_option(request));

    let mounting = mount();
    let connection = accept(scene, &listener);
    answer(&connection, NULL, &[]);
    let unanswered = words(&connection.receive(WAIT).unwrap())[0];
    scene.disconnect(&connection);

    // The client comes back with the same call, and gives up when it has read the answer.
    let connection = accept(scene, &listener);
    let id = answer(&connection, COMPOUND, &[MINOR_VERSION_MISMATCH, 0, 0]);
    assert_eq!(id, unanswered);
    assert_eq!(guest::errno(mounting), libc::EPROTONOSUPPORT);
    scene.saw(Column::Request, "NULL, COMPOUND");
    scene.is_disconnected(&connection);
}

fn accept(scene: &Scene, listener: &Listener) -> Connection {
    let request = listener.request(WAIT).unwrap();
    check_greeting(request.private_data());
    scene.accept(request, &greeting(false))
}

/// Answers the next call, which must be of `procedure`, and returns its id.
fn answer(connection: &Connection, procedure: u32, results: &[u32]) -> u32 {
    let request = words(&connection.receive(WAIT).unwrap());
    let id = request[0];
    assert_eq!([request[1], request[3]], [1, INLINE]);
    // It has no chunks to READ or WRITE, but may offer one for a long reply.
    let call = match request[4..] {
        [0, 0, 0, ref call @ ..] => call,
        [0, 0, 1, segments, ref rest @ ..] => &rest[4 * segments as usize..],
        _ => panic!("{request:x?}"),
    };
    assert_eq!(call[..6], [id, 0, 2, NFS, 4, procedure]);
    let reply = bytes(&[&[id, 1, 1, INLINE], &[0; 3], &[id], &SUCCESS, results]);
    connection.send(&reply, WAIT).unwrap();
    id
}

fn mount(
    source: &'static CStr,
    kind: &'static CStr,
    settings: String,
) -> JoinHandle<io::Result<()>> {
    guest::spawn(move || {
        let (folder, settings) = (CString::new(FOLDER)?, CString::new(settings)?);
        let (folder, settings) = (folder.as_ptr(), settings.as_ptr().cast());
        // SAFETY: all four are C strings that outlive the call.
        match unsafe { libc::mount(source.as_ptr(), folder, kind.as_ptr(), 0, settings) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    })
}

fn bytes(words: &[&[u32]]) -> Vec<u8> {
    words
        .concat()
        .into_iter()
        .flat_map(u32::to_be_bytes)
        .collect()
}

fn words(bytes: &[u8]) -> Vec<u32> {
    let (words, _) = bytes.as_chunks();
    words.iter().copied().map(u32::from_be_bytes).collect()
}
