//! The critical sections that span several calls: from `ibv_wr_start` or `ibv_start_poll` to their ends.

/// The thread that is in one, by the address of a variable of its own.
#[derive(Default)]
pub struct Section(Option<usize>);

impl Section {
    /// Returns whether the calling thread now has it.
    #[inline]
    pub fn enter(&mut self) -> bool {
        thread_local!(static MARK: u8 = const { 0 });
        let caller = MARK.with(|mark| std::ptr::from_ref(mark).addr());
        *self.0.get_or_insert(caller) == caller
    }

    #[inline]
    pub fn leave(&mut self) {
        self.0 = None;
    }
}
