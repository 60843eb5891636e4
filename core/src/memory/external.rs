//! The view of memory that is not this process's own.

use std::fmt;
use std::fs::File;
use std::ops::RangeBounds;
use std::os::fd::AsFd;
use std::sync::Arc;

use super::allocation::Allocation;
use super::mapping::Mapping;
use super::view::View;
use super::{Domain, Origin, Registration, Roles, Span, misuse, within};
use crate::{Feature, Result};

/// Part of a dma-buf, such as a GPU's memory, or of a file. Clones and slices copy nothing.
///
/// Others can change it at any moment, and the processor may not reach it at all. So it is never
/// sent inline, and never lent:
///
/// ```compile_fail,E0608
/// fn first(memory: anyrdma_core::ExternalMemory) -> u8 { memory[0] }
/// ```
///
/// Its length is fixed. [`Transfer::length`](crate::Transfer::length) says how much of it a receive
/// has filled.
///
/// A message that was received into it has no bytes to show, so take its memory instead. To READ into it,
/// perform an [`Operation::read`](crate::Operation::read). Shared receive queues and
/// [`Operation::grant`](crate::Operation::grant) do not take it.
///
/// On the userspace transports the processor moves the bytes, through a copy, and a page that is not
/// cached holds up the worker.
#[derive(Clone)]
#[doc(alias("ibv_reg_dmabuf_mr", "GPUDirect", "device memory", "mmap"))]
pub struct ExternalMemory {
    pub(super) view: View,
    mapping: Arc<Mapping>,
}

impl ExternalMemory {
    /// `length` bytes of a dma-buf from `offset` on, for any role. The descriptor may be closed
    /// afterwards. Registering it needs [`Feature::DmaBuf`].
    pub fn dma_buf(descriptor: impl AsFd, offset: u64, length: usize) -> Result<Self> {
        Mapping::of_dma_buf(descriptor.as_fd(), offset, length).map(Self::new)
    }

    /// `length` bytes of a file from `offset` on, mapped for the roles that only read. The file may
    /// be closed afterwards. Registering it with a kernel device needs Linux 6.2.
    ///
    /// If it is changed meanwhile, the peer gets old bytes, new ones or a mix. If it is truncated,
    /// a device may go on with the pages that it has registered. Otherwise the connection that needs
    /// a lost page ends. The process gets no `SIGBUS`. A page that is only cut short is not lost:
    /// past the new end it reads as zeros, and the operation succeeds.
    ///
    /// On a kernel device, registering a lost page fails, and on siw a small send from one ends the connection.
    pub fn file(file: &File, offset: u64, length: usize) -> Result<Self> {
        Mapping::of_file(file, offset, length).map(Self::new)
    }

    /// Registers this clone, and those made from it later, in one more domain, for this end's
    /// operations. [`Domain::grant_external`] is for the peer's.
    ///
    /// As a `READ_SINK` it [stays open](crate::Behaviour::read_sink_stays_open) to the peer on some
    /// transports, so register only the slice that READs land in for that.
    ///
    /// On mlx5, `RECEIVE` is `Unsupported` for a dma-buf that cannot be mapped for writing, unless the
    /// program starts with `MLX5_SCATTER_TO_CQE=0`.
    pub fn register(&mut self, domain: &Domain, roles: Roles) -> Result<()> {
        if roles.is_empty() || roles.intersects(Roles::PEER) {
            let own = Roles::LOCAL | Roles::READ_SINK;
            let message =
                format!("external memory is registered for some of {own:?}, not {roles:?}");
            return Err(misuse(message).with_fix("open it to the peer with Domain::grant_external"));
        }
        let registration = self.registration(domain, roles)?;
        self.view.add_registration(domain, roles, registration);
        Ok(())
    }

    /// Some of the same bytes, with the same registrations.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        Ok(Self {
            view: self.view.part(within(range, self.len())?),
            mapping: self.mapping.clone(),
        })
    }

    /// The size in bytes.
    pub fn len(&self) -> usize {
        self.view.span.len()
    }

    /// Whether the size is 0.
    pub fn is_empty(&self) -> bool {
        self.view.span.is_empty()
    }

    /// Whether no other view shares its newest registration.
    #[doc(hidden)]
    pub fn is_unique(&mut self) -> bool {
        self.view.is_unique()
    }

    fn new((mapping, span): (Mapping, Span)) -> Self {
        let mapping = Arc::new(mapping);
        let _pages = mapping.clone();
        let view = View::new((Allocation::External { _pages }, span));
        Self { view, mapping }
    }

    /// A new registration, for a view or a grant that holds this memory.
    pub(super) fn registration(
        &self,
        domain: &Domain,
        roles: Roles,
    ) -> Result<Option<Box<dyn Registration>>> {
        let origin = self.origin();
        match origin {
            Origin::File if roles.intersects(Roles::WRITTEN) => {
                let written = roles & Roles::WRITTEN;
                let message = format!("a file is mapped read-only, so it cannot be {written:?}");
                return Err(misuse(message));
            }
            Origin::File => {}
            Origin::DmaBuf { .. } => domain.require(Feature::DmaBuf)?,
        }
        domain.register_from(Some(origin), self.view.span, roles, domain.rights(roles))
    }

    fn origin(&self) -> Origin<'_> {
        self.mapping.origin(self.view.span)
    }
}

impl fmt::Debug for ExternalMemory {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let what = match self.origin() {
            Origin::File => "file",
            Origin::DmaBuf { .. } => "dma-buf",
        };
        let length = self.len();
        write!(formatter, "ExternalMemory({length} bytes of a {what})")
    }
}
