//! One of rdma-core's libraries, loaded at run time.

use std::mem::ManuallyDrop;

use super::Unloadable;

pub(super) struct Library {
    name: &'static str,
    /// Never unloaded, since its functions are kept.
    loaded: ManuallyDrop<libloading::Library>,
}

impl Library {
    pub(super) fn open(name: &'static str) -> Result<Self, Unloadable> {
        // SAFETY: rdma-core's libraries may be initialised on any thread at any time.
        match unsafe { libloading::Library::new(name) } {
            Ok(loaded) => Ok(Self {
                name,
                loaded: ManuallyDrop::new(loaded),
            }),
            Err(error) => Err(unopened(name, &error, cfg!(target_feature = "crt-static"))),
        }
    }

    /// # Safety
    ///
    /// `F` is a pointer to a function with the signature of `name`.
    pub(super) unsafe fn function<F: Copy>(&self, name: &str) -> Result<F, Unloadable> {
        // SAFETY: the type is right by our contract, and the library is never unloaded.
        unsafe { self.loaded.get::<F>(name.as_bytes()) }
            .map(|symbol| *symbol)
            .map_err(|_| Unloadable {
                library: self.name,
                reason: format!("it lacks {name}, so it is too old"),
                fix: "upgrade to rdma-core 28 or later",
            })
    }
}

fn unopened(library: &'static str, error: &libloading::Error, is_static: bool) -> Unloadable {
    let (reason, fix) = match is_static {
        true => (
            format!("this program is linked statically ({error})"),
            "link it dynamically: build for a -gnu target, or with \
             RUSTFLAGS='-C target-feature=-crt-static'; or use user-roce or user-iwarp",
        ),
        false => (
            error.to_string(),
            "sudo apt install librdmacm1 libibverbs1 ibverbs-providers \
             (or dnf install librdmacm libibverbs)",
        ),
    };
    Unloadable {
        library,
        reason,
        fix,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_static_program_is_not_told_to_install_what_it_could_never_load() {
        let error = libloading::Error::DlOpenUnknown;
        let [dynamic, linked_in] = [false, true].map(|is_static| unopened("", &error, is_static));
        assert!(dynamic.fix.contains("install"));
        assert!(linked_in.reason.contains("statically") && !linked_in.fix.contains("install"));
    }
}
