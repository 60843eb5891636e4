//! Completion queues and channels.

use std::ffi::{c_int, c_void};

use super::boundary::*;
use crate::abi::*;
use crate::adapter::Adapter;
use crate::failure::{Errno, Outcome};
use crate::process;
use crate::section::Section;

/// A program that spins gives up its processor after so many polls, in case its peer is waiting for it.
const POLLS_PER_YIELD: u32 = 32;

#[inline]
fn poll<T>(body: impl FnOnce(&mut Adapter) -> Outcome<T>) -> Outcome<T> {
    let (found, empty_polls) = with(|it| {
        process::note_poll();
        Ok((body(it)?, it.empty_polls()))
    })?;
    if empty_polls % POLLS_PER_YIELD == POLLS_PER_YIELD - 1 {
        std::thread::yield_now();
    }
    Ok(found)
}

macro_rules! readers {
    ($($name:ident: $type:ty = $field:ident,)*) => {
        exports! {$(
            fn $name(cq: *mut ibv_cq) -> $type { with(|it| Ok(it.current_completion(cq)?.$field.into())) }
        )*}
    };
}

readers! {
    ibv_wc_read_opcode: u32 = opcode,
    ibv_wc_read_vendor_err: u32 = vendor_err,
    ibv_wc_read_byte_len: u32 = byte_len,
    ibv_wc_read_imm_data: u32 = imm_data,
    ibv_wc_read_qp_num: u32 = qp_num,
    ibv_wc_read_src_qp: u32 = src_qp,
    ibv_wc_read_wc_flags: u32 = wc_flags,
    ibv_wc_read_slid: u32 = slid,
    ibv_wc_read_sl: u8 = sl,
    ibv_wc_read_dlid_path_bits: u8 = dlid_path_bits,
}

exports! {
    fn ibv_create_comp_channel(context: *mut ibv_context) -> *mut ibv_comp_channel {
        with(|it| it.create_channel(context))
    }

    fn ibv_destroy_comp_channel(channel: *mut ibv_comp_channel) -> Code {
        with(|it| it.destroy_channel(channel.into()))
    }

    fn ibv_create_cq(
        context: *mut ibv_context, cqe: u32, cq_context: *mut c_void, channel: *mut ibv_comp_channel, comp_vector: u32,
    ) -> *mut ibv_cq {
        let asked = ibv_cq_init_attr_ex { cqe, cq_context, channel, comp_vector, ..Default::default() };
        with(|it| it.create_queue(context, &asked))
    }

    fn ibv_create_cq_ex(context: *mut ibv_context, asked: *mut ibv_cq_init_attr_ex) -> *mut ibv_cq {
        // SAFETY: by the contract.
        let asked = unsafe { read(asked) }?;
        with(|it| it.create_queue(context, &asked))
    }

    fn ibv_resize_cq(cq: *mut ibv_cq, entries: u32) -> Code { with(|it| it.resize_queue(cq, entries)) }

    fn ibv_destroy_cq(cq: *mut ibv_cq) -> Code { destroy("ibv_destroy_cq", cq, Adapter::destroy_queue) }

    fn ibv_req_notify_cq(cq: *mut ibv_cq, solicited_only: c_int) -> Code {
        with(|it| it.arm_queue(cq, solicited_only != 0))
    }

    fn ibv_poll_cq(cq: *mut ibv_cq, room: c_int, completions: *mut ibv_wc) -> c_int {
        require!(room <= 0 || !completions.is_null(), "an argument is null");
        let mut place = completions;
        let take = |completion| {
            // SAFETY: by the contract there are `room` places, and no more are filled.
            unsafe { place.write(completion) };
            place = place.wrapping_add(1);
        };
        Ok(poll(|it| it.poll_queue(cq, room.max(0) as usize, take))? as c_int)
    }

    /// If it finds nothing, the program does not call `ibv_end_poll`.
    fn ibv_start_poll(cq: *mut ibv_cq) -> Code {
        enter(|it| it.iterating(cq))?;
        let start = |it: &mut Adapter| {
            let is_found = it.advance_queue(cq)?;
            if !is_found {
                it.iterating(cq)?.leave();
            }
            Ok(is_found)
        };
        poll(start)?.then_some(()).ok_or(Errno::NOENT.into())
    }

    fn ibv_end_poll(cq: *mut ibv_cq) -> () { with(|it| it.iterating(cq).map(Section::leave)) }

    fn ibv_next_poll(cq: *mut ibv_cq) -> Code {
        poll(|it| it.advance_queue(cq))?.then_some(()).ok_or(Errno::NOENT.into())
    }

    fn ibv_get_cq_event(channel: *mut ibv_comp_channel, cq: Out<*mut ibv_cq>, context: Out<*mut c_void>) -> Status {
        cq.check()?;
        let event = wait(|it| it.next_completion_event(channel))?;
        context.offer(event.1);
        cq.set(event.0)
    }

    fn ibv_ack_cq_events(cq: *mut ibv_cq, count: u32) -> () { acknowledge(|it| it.acknowledge(cq.addr(), count)) }
}
