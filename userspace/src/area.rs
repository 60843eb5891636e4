//! Access to the memory of posted work and of grants.

use std::ops::Range;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyrdma_core::Rights;
use anyrdma_core::provider::{Atomic, LocalKey};
use anyrdma_engine::provider::{Action, ScatterEntry, Work};
use smallvec::{SmallVec, smallvec};

use crate::Fault;
use crate::external::{self, Bounced, External};
use crate::region::{Claim, Region};

/// Some bytes of this process, by the addresses that registering them has exposed.
pub(crate) type Addresses = Range<u64>;

/// A run of bytes that a transport may copy to or from: a posted scatter list, or a range that
/// [`Keys::check`](crate::Keys::check) let through.
///
/// It can be kept for as long as the operation lasts. A grant may be revoked meanwhile, and then
/// the next access fails with [`Fault::UnknownKey`]. Posted memory fails only for a bad range, for
/// a write to what is only to be sent, or as [`Fault::Unreadable`].
#[derive(Debug, Default)]
pub struct Area {
    spans: SmallVec<[Addresses; 4]>,
    length: usize,
    is_writable: bool,
    /// It stands for a grant that is gone, and has no spans.
    is_dropped: bool,
    /// Some of it is external memory, so only a copy is lent, and only for reading.
    is_external: bool,
    /// A bit for each span that is a mapped file's.
    files: u32,
    /// With a region there is exactly one span.
    region: Option<Arc<Region>>,
}

impl Area {
    /// Stands in a receive for memory that its owner may not use. No byte fits in it.
    pub const FORBIDDEN: ScatterEntry = ScatterEntry {
        address: u64::MAX,
        length: 0,
        key: LocalKey(0),
    };

    /// Whether it was posted as [`FORBIDDEN`](Self::FORBIDDEN).
    pub fn is_forbidden(&self) -> bool {
        matches!(&self.spans[..], [span] if span.start == Self::FORBIDDEN.address)
    }

    /// The memory of an entry of a send queue. Only that of a READ or an atomic can be written.
    ///
    /// # Safety
    ///
    /// The memory is lent as `Provider` says, and the area is not used once that loan has ended.
    #[inline]
    pub unsafe fn of(work: &Work<'_>) -> Self {
        let is_writable = matches!(work.action, Action::Read(_) | Action::Atomic(..));
        // SAFETY: by our contract.
        unsafe { Self::posted(work.entries.iter().copied(), is_writable) }
    }

    /// # Safety
    ///
    /// Whenever the area is used, the memory is valid and nobody else writes to it. If it is
    /// writable, nobody else reads it either, and the segments do not overlap. Those with the key of
    /// external memory need only be mapped. There are at most 32.
    #[inline]
    pub(crate) unsafe fn posted(
        entries: impl Iterator<Item = ScatterEntry>,
        is_writable: bool,
    ) -> Self {
        let mut area = Self {
            is_writable,
            ..Self::default()
        };
        for ScatterEntry {
            address,
            length,
            key,
        } in entries
        {
            if key.0 >= external::FIRST_KEY {
                std::hint::cold_path();
                area.is_external = true;
                area.files |= u32::from(key == External::File.key()) << area.spans.len();
            }
            area.spans.push(address..address + u64::from(length));
            area.length += length as usize;
        }
        area
    }

    /// The memory that a peer names, if `region` is open for `right`.
    pub(crate) fn granted(
        region: Arc<Region>,
        (address, length): (u64, usize),
        right: Rights,
    ) -> Result<Self, Fault> {
        if right.is_empty() || !region.open_rights().contains(right) {
            return Err(Fault::Rights);
        }
        Ok(Self {
            spans: smallvec![region.part(address, length)?],
            length,
            is_writable: right != Rights::REMOTE_READ,
            is_dropped: false,
            is_external: region.external.is_some(),
            files: (region.external == Some(External::File)).into(),
            region: Some(region),
        })
    }

    /// Moves on to the next `length` bytes of the same grant, if it has that many and they start at
    /// `address`. The rights stay the same, and a revocation shows at the next access as always.
    #[inline]
    pub fn advance(&mut self, address: u64, length: usize) -> bool {
        let (Some(region), [span]) = (&self.region, &mut self.spans[..]) else {
            return false;
        };
        match region.part(address, length) {
            Ok(next) if next.start == span.end && length > 0 => {
                (*span, self.length) = (next, length)
            }
            _ => return false,
        }
        true
    }

    pub(crate) fn dropped(length: usize) -> Self {
        Self {
            length,
            is_dropped: true,
            ..Self::default()
        }
    }

    /// The size in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.length
    }

    /// Whether the size is 0.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.length == 0
    }

    /// Lends `range` for reading. Revoking a grant waits for the loan, so hold it for one copy or
    /// one non-blocking system call. A thread may hold several.
    #[inline]
    pub fn read(&self, range: Range<usize>) -> Result<Reading<'_>, Fault> {
        self.lend(range, false)
    }

    /// Lends `range` for writing, as briefly as [`read`](Self::read) does. The thread must hold no
    /// other loan. External memory is refused as [`Fault::Rights`]: it takes [`copy_in`](Self::copy_in).
    #[inline]
    pub fn write(&mut self, range: Range<usize>) -> Result<Writing<'_>, Fault> {
        if self.is_external {
            return Err(Fault::Rights);
        }
        self.lend(range, true).map(Writing)
    }

    /// Fills `destination` from `offset` on.
    #[inline]
    pub fn copy_out(&self, offset: usize, destination: &mut [u8]) -> Result<(), Fault> {
        let reading = self.read(offset..offset.saturating_add(destination.len()))?;
        reading.copy_to(destination);
        Ok(())
    }

    /// Stores `source` from `offset` on. For a grant that was dropped it is discarded, which is what
    /// would have become of it a moment earlier.
    #[inline]
    pub fn copy_in(&mut self, offset: usize, mut source: &[u8]) -> Result<(), Fault> {
        let range = offset..offset.saturating_add(source.len());
        if self.is_external {
            return self.store(range, source);
        }
        let mut writing = match self.write(range) {
            Err(Fault::Dropped) => return Ok(()),
            loan => loan?,
        };
        for piece in writing.pieces_mut() {
            let (head, rest) = source.split_at(piece.len());
            piece.copy_from_slice(head);
            source = rest;
        }
        Ok(())
    }

    /// Applies `atomic` to an area of eight aligned bytes, and returns what it found there.
    pub fn atomic(&mut self, atomic: Atomic) -> Result<u64, Fault> {
        let word = match &self.spans[..] {
            [] if self.is_dropped => return Err(Fault::Dropped),
            [span] if self.length == size_of::<u64>() => bytes(span.clone()).cast::<AtomicU64>(),
            _ => return Err(Fault::Misaligned),
        };
        if !word.is_aligned() {
            return Err(Fault::Misaligned);
        }
        let _claim = self.claim(&(0..size_of::<u64>()), true)?;
        let _turn = self.is_external.then(|| external::lock(word.addr() as u64));
        // SAFETY: the word is aligned, and those two keep it valid and every other copy off it.
        let word = unsafe { &*word };
        Ok(match atomic.operands() {
            (addend, None) => word.fetch_add(addend, Ordering::SeqCst),
            (new, Some(expected)) => word
                .compare_exchange(expected, new, Ordering::SeqCst, Ordering::SeqCst)
                .unwrap_or_else(|found| found),
        })
    }

    #[inline]
    fn lend(&self, range: Range<usize>, writing: bool) -> Result<Reading<'_>, Fault> {
        let claim = self.claim(&range, writing)?;
        let (range, copy) = match self.is_external {
            true => (0..range.len(), self.copy(range)?),
            false => (range, Bounced::default()),
        };
        Ok(Reading {
            spans: &self.spans,
            range,
            copy,
            _claim: claim,
        })
    }

    /// The copy that a loan of `range` has, under its claim.
    #[cold]
    fn copy(&self, range: Range<usize>) -> Result<Bounced, Fault> {
        let is_file = (0..).map(|place| self.files >> place & 1 != 0);
        let pieces = parts(&self.spans, range.clone()).zip(is_file);
        let pieces = pieces.filter(|(piece, _)| !piece.is_empty());
        // SAFETY: as for `Reading::pieces`.
        unsafe { Bounced::new(pieces, range.len()) }
    }

    /// [`copy_in`](Self::copy_in) for external memory, which is not read: that is slow over a bus.
    #[cold]
    fn store(&mut self, range: Range<usize>, mut source: &[u8]) -> Result<(), Fault> {
        let _claim = match self.claim(&range, true) {
            Err(Fault::Dropped) => return Ok(()),
            claim => claim?,
        };
        for piece in parts(&self.spans, range) {
            let (head, rest) = source.split_at((piece.end - piece.start) as usize);
            // SAFETY: as for `Writing::pieces_mut`. A file is never registered for a role that writes.
            unsafe { external::store(piece.start, head) };
            source = rest;
        }
        Ok(())
    }

    /// Checks an access, and holds off the revocation of a grant.
    #[inline]
    fn claim(&self, range: &Range<usize>, writing: bool) -> Result<Option<Claim<'_>>, Fault> {
        if range.start > range.end || range.end > self.length {
            return Err(Fault::Bounds);
        }
        if self.is_dropped {
            return Err(Fault::Dropped);
        }
        if writing && !self.is_writable && !range.is_empty() {
            return Err(Fault::Rights);
        }
        (self.region.as_ref())
            .map(|region| region.claim(part(&self.spans[0], range.clone()), writing))
            .transpose()
    }
}

/// Part of an [`Area`], lent for reading.
#[derive(Debug)]
pub struct Reading<'a> {
    spans: &'a [Addresses],
    /// Within the copy, if there is one.
    range: Range<usize>,
    copy: Bounced,
    _claim: Option<Claim<'a>>,
}

impl Reading<'_> {
    /// The bytes in order, for a checksum or a vectored send. No piece is empty.
    #[inline]
    pub fn pieces(&self) -> impl Iterator<Item = &[u8]> {
        // SAFETY: posted memory is valid and unchanging, by the contract of `Area::posted`. For
        // granted memory the claim holds off `close` and every writer until `self` is dropped.
        // A copy is this loan's alone.
        self.parts().map(|bytes| unsafe { &*bytes })
    }

    /// Fills `destination`, which has the same length.
    #[inline]
    pub fn copy_to(&self, mut destination: &mut [u8]) {
        for piece in self.pieces() {
            let (head, rest) = destination.split_at_mut(piece.len());
            head.copy_from_slice(piece);
            destination = rest;
        }
    }

    #[inline]
    fn parts(&self) -> impl Iterator<Item = *mut [u8]> + use<'_> {
        let spans = self.copy.spans().unwrap_or(self.spans);
        parts(spans, self.range.clone()).filter_map(|part| (!part.is_empty()).then(|| bytes(part)))
    }
}

/// Part of an [`Area`], lent for writing.
#[derive(Debug)]
pub struct Writing<'a>(Reading<'a>);

impl Writing<'_> {
    /// The bytes in order, for a vectored receive. No piece is empty.
    #[inline]
    pub fn pieces_mut(&mut self) -> impl Iterator<Item = &mut [u8]> {
        // SAFETY: as for `Reading::pieces`, and the area is writable: a claim holds off readers
        // too, and posted memory has none, nor pieces that overlap.
        self.0.parts().map(|bytes| unsafe { &mut *bytes })
    }

    /// The bytes in order, to check what was written.
    #[inline]
    pub fn pieces(&self) -> impl Iterator<Item = &[u8]> {
        self.0.pieces()
    }
}

/// What each of `spans` has of `range`, which counts through them all.
#[inline]
fn parts(spans: &[Addresses], range: Range<usize>) -> impl Iterator<Item = Addresses> {
    let Range { mut start, mut end } = range;
    spans.iter().map(move |span| {
        let (part, length) = (part(span, start..end), (span.end - span.start) as usize);
        (start, end) = (start.saturating_sub(length), end.saturating_sub(length));
        part
    })
}

/// As much of `range` as lies within `span`.
#[inline]
fn part(span: &Addresses, range: Range<usize>) -> Addresses {
    let at = |offset| span.end.min(span.start.saturating_add(offset as u64));
    at(range.start)..at(range.end)
}

#[inline]
fn bytes(span: Addresses) -> *mut [u8] {
    let start = ptr::with_exposed_provenance_mut(span.start as usize);
    ptr::slice_from_raw_parts_mut(start, (span.end - span.start) as usize)
}
