//! Handing out a context's doorbell registers.
//!
//! A UAR page holds two registers. Every process on the PCI function draws from the same pages, a
//! VF may have few, and libmlx5 returns a page only when its context is closed. So the first QPs
//! get a register each, and the others share a few under a lock.

use std::io;
use std::sync::{Arc, Mutex, Weak};

use super::Device;
use crate::error::Error;
use crate::sys::ThreadDomain;
use crate::util::lock;

/// The registers that go to QPs that did not ask for one.
const MAX_OWN: usize = 8;
/// With [`MAX_OWN`] these take 7 pages, where libmlx5 takes 8 for a context's QPs.
const MAX_SHARED: usize = 6;

#[derive(Default)]
pub(super) struct Registers(Mutex<Taken>);

#[derive(Default)]
struct Taken {
    own: Vec<Weak<ThreadDomain>>,
    /// These are kept until the device is closed, so that a QP can always be made.
    shared: Vec<Arc<ThreadDomain>>,
}

/// Whether `MLX5_SHUT_UP_BF` allows BlueFlame. libmlx5 does not always show that switch in what it
/// exports.
pub(crate) fn allows_blueflame() -> bool {
    std::env::var_os("MLX5_SHUT_UP_BF").is_none_or(|value| value == "0")
}

impl Device {
    /// A register that nothing else uses. After the first few, only a caller that `insists` gets one.
    pub(crate) fn own_register(&self, insists: bool) -> Option<Arc<ThreadDomain>> {
        let Taken { own, shared } = &mut *lock(&self.0.registers.0);
        if shared.is_empty() {
            shared.push(self.new_register().ok()?);
        }
        own.retain(|register| register.strong_count() > 0);
        if own.len() >= MAX_OWN && !insists {
            return None;
        }
        self.new_register().ok().inspect(|register| own.push(Arc::downgrade(register)))
    }

    /// The shared register that has the fewest QPs.
    pub(crate) fn shared_register(&self) -> io::Result<Arc<ThreadDomain>> {
        let shared = &mut lock(&self.0.registers.0).shared;
        let least = shared.iter().min_by_key(|register| Arc::strong_count(register));
        match least {
            Some(least) if Arc::strong_count(least) == 1 || shared.len() == MAX_SHARED => {
                Ok(least.clone())
            }
            _ => match self.new_register() {
                Ok(new) => {
                    shared.push(new.clone());
                    Ok(new)
                }
                Err(error) => least.cloned().ok_or(error),
            },
        }
    }

    /// The error of an `action` that failed with `error`, naming the UAR pages if there is none left
    /// for a first register.
    pub(crate) fn blame_uar_pages(&self, action: &str, error: Error) -> Error {
        match self.shared_register() {
            Err(cause) if cause.kind() == io::ErrorKind::OutOfMemory => {
                Error::os(format_args!("{action} on {}", self.info().name), cause).note(
                    "the device has no UAR page left for doorbells, and all its processes share \
                     them: close other contexts, or give the function a larger BAR with mlxconfig",
                )
            }
            _ => error,
        }
    }

    fn new_register(&self) -> io::Result<Arc<ThreadDomain>> {
        // libmlx5 then puts every QP on the context's one page that is not write-combining.
        if !allows_blueflame() {
            return Err(io::ErrorKind::Unsupported.into());
        }
        ThreadDomain::new(self.context()).map(Arc::new)
    }
}
