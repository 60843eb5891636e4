//! The device, its port and its asynchronous events.

use std::ffi::{CStr, CString, OsStr, c_char, c_int, c_void};
use std::mem::offset_of;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::OnceLock;

use super::boundary::*;
use crate::abi::*;
use crate::adapter::{Adapter, Model};
use crate::failure::{Errno, Outcome};
use crate::settings::Settings;
use crate::table::Key;

/// A list of one, which ends with a null pointer.
pub fn list_of<C>(only: Key<C>, count: &Out<c_int>) -> Key<*mut C> {
    count.offer(1);
    Box::into_raw(Box::new([only.pointer(), std::ptr::null_mut()]))
        .cast::<*mut C>()
        .into()
}

/// # Safety
///
/// It is null, or from [`list_of`] and not used again.
pub unsafe fn free_list<C>(list: *mut *mut C) -> Outcome {
    if !list.is_null() {
        // SAFETY: by our contract.
        drop(unsafe { Box::from_raw(list.cast::<[*mut C; 2]>()) });
    }
    Ok(())
}

/// Fills a structure of which the program's header may know more or less than is known here.
///
/// # Safety
///
/// `place` is null, or has room for `size` bytes.
unsafe fn fill<T>(place: *mut c_void, size: usize, value: T) -> Outcome {
    require!(!place.is_null(), "an argument is null");
    // SAFETY: by our contract.
    unsafe {
        place.write_bytes(0, size);
        place.copy_from_nonoverlapping((&raw const value).cast(), size.min(size_of::<T>()));
    }
    Ok(())
}

fn gid_entry(context: *mut ibv_context, port: u32, index: u32) -> Outcome<Option<ibv_gid_entry>> {
    with(|it| {
        it.check_port(context, port)
            .and_then(|()| it.gid_entry(index))
    })
}

exports! {
    fn ibv_get_device_list(count: Out<c_int>) -> *mut *mut ibv_device {
        guarded(|| Ok(list_of(Adapter::device()?, &count)))
    }

    fn ibv_free_device_list(list: *mut *mut ibv_device) -> () {
        // SAFETY: by the contract.
        unsafe { free_list(list) }
    }

    fn ibv_get_device_name(device: *mut ibv_device) -> *mut c_char {
        guarded(|| Adapter::check_device(device))?;
        Ok(device.wrapping_byte_add(offset_of!(ibv_device, name)).cast::<c_char>().into())
    }

    fn ibv_get_device_guid(device: *mut ibv_device) -> u64 {
        guarded(|| Adapter::check_device(device)).map(|()| Model::GUID.to_be())
    }

    fn ibv_is_fork_initialized() -> u32 { Ok(IBV_FORK_UNNEEDED) }

    fn ibv_open_device(device: *mut ibv_device) -> *mut ibv_context {
        with(|it| Adapter::check_device(device).and_then(|()| it.open_context()))
    }

    fn ibv_close_device(context: *mut ibv_context) -> Status {
        with(|it| it.close_context(context))
    }

    fn ibv_query_device(context: *mut ibv_context, attributes: Out<ibv_device_attr>) -> Code {
        with(|it| it.check_context(context).and_then(|()| attributes.set(it.model.attributes())))
    }

    fn ibv_query_device_ex(context: *mut ibv_context, _input: *mut c_void, place: *mut c_void, size: usize) -> Code {
        let orig_attr = with(|it| it.check_context(context).map(|()| it.model.attributes()))?;
        let device_cap_flags_ex = orig_attr.device_cap_flags.into();
        let all = ibv_device_attr_ex { orig_attr, device_cap_flags_ex, phys_port_cnt_ex: 1, ..Default::default() };
        // SAFETY: by the contract.
        unsafe { fill(place, size, all) }
    }

    fn query_port(context: *mut ibv_context, port: u8, place: *mut c_void, size: usize) -> Code {
        let attributes = with(|it| it.check_port(context, port.into()).map(|()| it.port_attributes()))?;
        // SAFETY: by the contract.
        unsafe { fill(place, size, attributes) }
    }

    /// Its callers may have the first structure, which ended after `flags`.
    fn ibv_query_port(context: *mut ibv_context, port: u8, attributes: Out<ibv_port_attr>) -> Code {
        with(|it| it.check_port(context, port.into()).and_then(|()| attributes.set(it.port_attributes())))
    }

    fn ibv_query_gid(context: *mut ibv_context, port: u8, index: u32, gid: Out<ibv_gid>) -> Status {
        gid.set(gid_entry(context, port.into(), index)?.unwrap_or_default().gid)
    }

    /// In the numbering of sysfs, where RoCE v2 is 1.
    fn ibv_query_gid_type(context: *mut ibv_context, port: u8, index: u32, kind: Out<u32>) -> Status {
        let entry = gid_entry(context, port.into(), index)?.unwrap_or_default();
        kind.set((entry.gid_type == IBV_GID_TYPE_ROCE_V2).into())
    }

    fn _ibv_query_gid_ex(context: *mut ibv_context, port: u32, index: u32, place: *mut c_void, flags: u32, size: usize) -> Code {
        require!(flags == 0, "there are no flags");
        let entry = gid_entry(context, port, index)?.ok_or(Errno::NODATA)?;
        // SAFETY: by the contract.
        unsafe { fill(place, size, entry) }
    }

    fn _ibv_query_gid_table(context: *mut ibv_context, table: *mut c_void, room: usize, flags: u32, size: usize) -> isize {
        require!(flags == 0, "there are no flags");
        with(|it| {
            it.check_context(context)?;
            let entries = Vec::from_iter((0..).map_while(|index| it.gid_entry(index).ok()?));
            require!(entries.len() <= room, "the table has {} entries, and there is room for {room}", entries.len());
            for (index, &entry) in entries.iter().enumerate() {
                // SAFETY: by the contract, which gives the table `room` entries of `size` bytes.
                unsafe { fill(table.wrapping_byte_add(index * size), size, entry) }?;
            }
            Ok(entries.len() as isize)
        })
    }

    fn ibv_query_pkey(context: *mut ibv_context, port: u8, index: c_int, key: Out<u16>) -> Status {
        with(|it| it.check_port(context, port.into()))?;
        if index == 0 { key.set(DEFAULT_PKEY) } else { Err(Errno::INVAL.into()) }
    }

    fn ibv_get_pkey_index(context: *mut ibv_context, port: u8, key: u16) -> Status {
        with(|it| it.check_port(context, port.into()))?;
        if key == DEFAULT_PKEY { Ok(()) } else { Err(Errno::NOENT.into()) }
    }

    fn ibv_get_async_event(context: *mut ibv_context, event: Out<ibv_async_event>) -> Status {
        event.check()?;
        event.set(wait(|it| it.next_async_event(context))?)
    }

    fn ibv_ack_async_event(event: *mut ibv_async_event) -> () {
        // SAFETY: by the contract.
        let object = unsafe { read(event) }?.element;
        acknowledge(|it| it.acknowledge(object.addr(), 1))
    }

    fn ibv_get_sysfs_path() -> *mut c_char {
        static PATH: OnceLock<CString> = OnceLock::new();
        let path = guarded(|| Ok(Settings::get()?.sysfs.as_os_str().as_bytes()))?;
        Ok(PATH.get_or_init(|| CString::new(path).unwrap_or_default()).as_ptr().cast_mut().into())
    }

    /// Gives the length of the text, which has no newline at its end, or -1.
    fn ibv_read_sysfs_file(folder: *const c_char, file: *const c_char, place: *mut c_void, size: usize) -> c_int {
        require!(!folder.is_null() && !file.is_null() && !place.is_null(), "an argument is null");
        // SAFETY: by the contract.
        let name = |name| OsStr::from_bytes(unsafe { CStr::from_ptr(name) }.to_bytes());
        guarded(|| {
            let text = std::fs::read(Path::new(name(folder)).join(name(file))).ok();
            let text = text.as_deref().map(|it| it.strip_suffix(b"\n").unwrap_or(it));
            let Some(text) = text.filter(|it| it.len() < size) else { return Ok(-1) };
            // SAFETY: there is room for the text and its terminator.
            unsafe { place.copy_from_nonoverlapping([text, &[0]].concat().as_ptr().cast(), text.len() + 1) };
            Ok(text.len() as c_int)
        })
    }
}
