//! Listening, for other hosts and for neighbours.

use std::net::{Ipv4Addr, SocketAddr};

use anyrdma_engine::provider::ListenerKey;

use super::{Adapter, Id, Step};
use crate::abi::*;
use crate::adapter::external;
use crate::failure::{Errno, Failure, Outcome, report};
use crate::neighbours::CHOICES;
use crate::table::Key;

impl Adapter {
    pub fn listen(&mut self, key: Key<rdma_cm_id>, backlog: i32) -> Outcome {
        if self.manager.ids.get(key)?.step == Step::Idle {
            self.bind_id(key, (Ipv4Addr::UNSPECIFIED, 0).into())?;
        }
        let id = self
            .manager
            .ids
            .get(key)?
            .expect(&[Step::Bound, Step::Listening], "after rdma_bind_addr")?;
        if id.step == Step::Listening {
            return Ok(());
        }
        id.backlog = backlog.max(0) as usize;
        let opened = self.open_listeners(key);
        match opened {
            Ok(()) => self.manager.ids.get(key)?.step = Step::Listening,
            Err(_) => self.stop_listening(key)?,
        }
        opened
    }

    fn open_listeners(&mut self, key: Key<rdma_cm_id>) -> Outcome {
        let address = self.manager.ids.get(key)?.source.ok_or(Errno::INVAL)?;
        if !self.model.is_iwarp() {
            self.open_rendezvous(key, address)?;
        }
        match self.other_family(key) {
            Some(_) if address.is_ipv4() => return Ok(()),
            Some(ipv4) => self.close_listeners(ipv4)?,
            None => {}
        }
        match self.open_listener(key, address) {
            Err(Failure {
                errno: Errno::ADDRINUSE,
                ..
            }) if !self.model.is_iwarp() && !address.ip().is_unspecified() => {
                if !address.ip().is_loopback() {
                    report(
                        "rdma_listen",
                        "another process has this address's RoCE port, so other hosts cannot connect",
                    );
                }
                Ok(())
            }
            opened => opened,
        }
    }

    fn open_rendezvous(&mut self, key: Key<rdma_cm_id>, address: SocketAddr) -> Outcome {
        let (space, mut choice) = (self.port_space(key)?, 0);
        loop {
            let rendezvous = space.rendezvous(address, choice);
            let mut open = || {
                external(&mut self.provider)?.hold(rendezvous, false)?;
                self.manager.ids.get(key)?.rendezvous = Some(rendezvous);
                // A wildcard covers it already.
                if !address.ip().is_unspecified() {
                    self.open_listener(key, rendezvous)?;
                }
                Outcome::Ok(())
            };
            match open() {
                Err(failure) if failure.errno == Errno::ADDRINUSE && choice + 1 < CHOICES => {
                    self.stop_listening(key)?;
                    choice += 1;
                }
                opened => break opened?,
            }
        }
        if choice > 0 {
            self.manager.ids.get(key)?.signpost = Some(space.signpost(address, choice)?);
        }
        Ok(())
    }

    /// Of two ids on one port, at `0.0.0.0` and at `::` for IPv6 only, the other if it listens. The provider's
    /// `::` serves both families, so they share that.
    pub(super) fn other_family(&mut self, key: Key<rdma_cm_id>) -> Option<Key<rdma_cm_id>> {
        let wildcard = |id: &Id| {
            let address = id
                .source
                .filter(|it| it.ip().is_unspecified() && (it.is_ipv4() || id.is_ipv6_only))?;
            Some((address.is_ipv4(), address.port(), id.shown.ps))
        };
        let (is_ipv4, port, space) = wildcard(self.manager.ids.find(key)?)?;
        let is_other =
            |id: &Id| id.step == Step::Listening && wildcard(id) == Some((!is_ipv4, port, space));
        self.manager.ids.keys_where(is_other).pop()
    }

    fn open_listener(&mut self, key: Key<rdma_cm_id>, address: SocketAddr) -> Outcome {
        let id = self.manager.ids.get(key)?;
        let mut options = id.options();
        options.backlog = options.backlog.max(id.backlog);
        let listener = ListenerKey(self.manager.listeners.vacant_key() as u32);
        self.provider.listen(listener, &address.into(), &options)?;
        self.manager.listeners.insert((key, address.ip()));
        self.manager.ids.get(key)?.listeners.push(listener);
        Ok(())
    }

    fn close_listeners(&mut self, key: Key<rdma_cm_id>) -> Outcome {
        for listener in self.manager.ids.get(key)?.listeners.drain(..) {
            self.provider.close_listener(listener);
            self.manager.listeners.remove(listener.0 as usize);
        }
        Ok(())
    }

    pub(super) fn stop_listening(&mut self, key: Key<rdma_cm_id>) -> Outcome {
        self.close_listeners(key)?;
        if let Some(rendezvous) = self.manager.ids.get(key)?.rendezvous.take() {
            external(&mut self.provider)?.leave(rendezvous);
        }
        let other = self
            .other_family(key)
            .and_then(|it| self.manager.ids.find(it));
        if let Some(id) = other.filter(|it| it.listeners.is_empty()) {
            let (other, address) = (id.shown.key(), id.source.ok_or(Errno::INVAL)?);
            self.open_listener(other, address)?;
        }
        Ok(())
    }
}
