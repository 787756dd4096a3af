//! What is known of each open context, and of its device.

use std::collections::{BTreeMap, BTreeSet};
use std::env;
use std::ffi::c_char;
use std::sync::atomic::AtomicU32;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use mlx5_direct::Backend;
use mlx5_direct::ffi::hw::RegisterLock;
use mlx5_direct::ffi::*;
use mlx5_hwdefs::DataSeg;

use crate::layout::Layout;
use crate::library::Mlx5dv;
use crate::report::Reason;
use crate::table::QpTable;

/// libibverbs has no hook for closing a context, so an entry stays until its address is used again.
static CONTEXTS: Mutex<BTreeMap<usize, Arc<Context>>> = Mutex::new(BTreeMap::new());
static DEVICES: Mutex<BTreeMap<[c_char; 64], &Device>> = Mutex::new(BTreeMap::new());
/// The addresses of the parent domains that have a thread domain.
pub(crate) static UNSHARED_PDS: Mutex<BTreeSet<usize>> = Mutex::new(BTreeSet::new());

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A function of the provider that a hook replaced.
pub(crate) fn theirs<F>(function: Option<F>) -> F {
    function.expect("a hook is installed only in place of a function")
}

pub(crate) struct Device {
    /// The lkey of the null MR, which discards what is written to it.
    pub(crate) null_lkey: AtomicU32,
    facts: OnceLock<Option<Facts>>,
}

/// What is learnt of a device when its first queue is used.
pub(crate) struct Facts {
    pub(crate) layout: Layout,
    pub(crate) has_atomics: bool,
    /// Whether CQEs can be stamped with the time of day.
    pub(crate) has_real_time: bool,
}

/// libmlx5's settings, which it reads from the environment when it opens a context.
#[derive(Clone, Copy)]
pub(crate) struct Settings {
    pub(crate) is_threaded: bool,
    pub(crate) has_blueflame: bool,
    /// Whether a request with no inline data goes by BlueFlame too.
    pub(crate) prefers_blueflame: bool,
    /// From rdma-core 40 on, libmlx5 refuses a post to a QP that is not ready for it.
    pub(crate) checks_state: bool,
}

/// These have libmlx5 do what this library cannot. It reads a signature's variable again for each
/// new queue.
pub(crate) fn refuse_variables(names: &[&'static str]) -> Result<(), Reason> {
    names
        .iter()
        .find(|name| env::var_os(name).is_some())
        .map_or(Ok(()), |name| Err(Reason::Variable(name)))
}

impl Settings {
    pub(crate) fn read(checks_state: bool) -> Result<Self, Reason> {
        let is = |name, value| env::var_os(name).map(|set| set == value);
        refuse_variables(&[
            "MLX5_QP_SIGNATURE",
            "MLX5_SRQ_SIGNATURE",
            "MLX5_DEBUG_FILE",
            "MLX5_FREEZE_ON_ERROR_CQE",
        ])?;
        if env::var("MLX5_DIRECT_BACKEND").is_ok_and(|it| it.parse().ok() == Some(Backend::Verbs)) {
            return Err(Reason::Variable("MLX5_DIRECT_BACKEND=verbs"));
        }
        Ok(Self {
            is_threaded: is("MLX5_SINGLE_THREADED", "1") != Some(true),
            has_blueflame: is("MLX5_SHUT_UP_BF", "0") != Some(false),
            prefers_blueflame: is("MLX5_POST_SEND_PREFER_BF", "0") != Some(true),
            checks_state,
        })
    }
}

/// A context of the process's libmlx5, whose queues can be taken.
#[derive(Clone, Copy)]
pub(crate) struct Direct {
    pub(crate) mlx5: &'static Mlx5,
    pub(crate) device: &'static Device,
    pub(crate) settings: Settings,
}

impl Direct {
    pub(crate) fn new(mlx5: &'static Mlx5, name: [c_char; 64], settings: Settings) -> Self {
        let device = *lock(&DEVICES).entry(name).or_insert_with(|| {
            let null_lkey = DataSeg::TERMINATOR.lkey.get().into();
            Box::leak(Box::new(Device { null_lkey, facts: OnceLock::new() }))
        });
        Self { mlx5, device, settings }
    }

    pub(crate) fn is_shared(&self, pd: *mut ibv_pd) -> bool {
        self.settings.is_threaded && !lock(&UNSHARED_PDS).contains(&pd.addr())
    }
}

#[derive(Clone)]
pub(crate) struct Context {
    /// The provider's own functions.
    pub(crate) ops: ibv_context,
    pub(crate) extension: ContextExtension,
    pub(crate) mlx5dv: Mlx5dv,
    pub(crate) direct: Result<Direct, Reason>,
    /// The doorbell registers that have been used, by address. Each keeps its next half between QPs.
    pub(crate) registers: Arc<Mutex<BTreeMap<usize, Arc<RegisterLock>>>>,
    pub(crate) qps: Arc<OnceLock<Box<QpTable>>>,
}

// SAFETY: only the function pointers of `ops` are used.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    pub(crate) fn find(context: *mut ibv_context) -> Option<Arc<Self>> {
        lock(&CONTEXTS).get(&context.addr()).cloned()
    }

    /// The context of a hook's object.
    pub(crate) fn of(context: *mut ibv_context) -> Arc<Self> {
        Self::find(context).expect("a context is recorded before its hooks are installed")
    }

    pub(crate) fn qps(&self) -> &QpTable {
        self.qps.get_or_init(QpTable::new)
    }

    pub(crate) fn record(self, context: *mut ibv_context) {
        lock(&CONTEXTS).insert(context.addr(), Arc::new(self));
    }

    /// # Safety
    /// `context` must be this one, and open.
    pub(crate) unsafe fn facts(
        &self,
        context: *mut ibv_context,
    ) -> Result<(Direct, &'static Facts), Reason> {
        let direct = self.direct?;
        // SAFETY: passed on to the caller.
        let facts = direct.device.facts.get_or_init(|| unsafe {
            let (mut attr, mut dv) = (ibv_device_attr_ex::default(), mlx5dv_context::default());
            let query = self.extension.query_device_ex?;
            let has_failed = query(context, std::ptr::null(), &mut attr, size_of_val(&attr)) != 0
                || (direct.mlx5.mlx5dv_query_device)(context, &mut dv) != 0
                || dv.flags & MLX5DV_CONTEXT_FLAGS_CQE_V1 == 0;
            Some(Facts {
                layout: Layout::find(direct.mlx5, &self.ops, context).filter(|_| !has_failed)?,
                has_atomics: attr.orig_attr.atomic_cap != IBV_ATOMIC_NONE,
                has_real_time: dv.flags & MLX5DV_CONTEXT_FLAGS_REAL_TIME_TS != 0,
            })
        });
        Ok((direct, facts.as_ref().ok_or(Reason::UnknownLayout)?))
    }
}

/// `len` default values, unless there is no memory for them.
pub(crate) fn slots<T: Default>(len: usize) -> Result<Box<[T]>, Reason> {
    let mut slots = Vec::new();
    slots.try_reserve_exact(len).map_err(|_| Reason::NoMemory)?;
    slots.resize_with(len, T::default);
    Ok(slots.into())
}
