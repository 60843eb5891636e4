//! Strings and structs that C may read until a later call.

use std::ffi::c_char;
use std::fmt::Display;

use bumpalo::Bump;

#[derive(Default)]
pub(crate) struct Loans {
    arena: Bump,
    /// Most polls lend nothing, and this is cheaper to look at than the arena.
    is_used: bool,
}

impl Loans {
    pub(crate) fn value<T: Copy>(&mut self, value: T) -> *const T {
        self.arena().alloc(value)
    }

    pub(crate) fn bytes(&mut self, bytes: &[u8]) -> *const u8 {
        self.arena().alloc_slice_copy(bytes).as_ptr()
    }

    pub(crate) fn text(&mut self, text: impl Display) -> *const c_char {
        self.bytes(format!("{text}\0").as_bytes()).cast()
    }

    /// Takes everything back.
    #[inline(always)]
    pub(crate) fn end(&mut self) {
        if self.is_used {
            self.is_used = false;
            self.arena.reset();
        }
    }

    fn arena(&mut self) -> &Bump {
        self.is_used = true;
        &self.arena
    }
}
