//! Installing the hooks in each new context.
//!
//! A provider hands libibverbs the functions of each new context with `verbs_set_ops`, so that one
//! symbol reaches every program, however the program loads libibverbs. The table that it passes
//! changes with each release of rdma-core. But libibverbs also shows most of the functions in the
//! public `ibv_context`, so a function's place in the table can be found by its address.

use std::ffi::c_void;
use std::mem::{transmute, transmute_copy};

use mlx5_direct::ffi::*;

use crate::context::{Context, Direct, Settings};
use crate::library::{Library, Mlx5dv, symbol};
use crate::report::{self, Reason};
use crate::{poll, post, setup, shuffle};

/// Far more than the functions of any `verbs_context_ops`.
const TABLE: usize = 512;

/// `struct verbs_context`, of which only the end is public.
#[repr(C)]
#[derive(Clone, Copy)]
struct Functions {
    extension: ContextExtension,
    ops: ibv_context,
}

/// Whether the queues of a provider's context can be taken.
///
/// # Safety
/// `device` must be live.
unsafe fn direct(provider: Option<&Library>, device: *mut ibv_device) -> Result<Direct, Reason> {
    let provider = provider.ok_or(Reason::Bundled)?;
    if symbol(Some(provider), c"mlx5dv_init_obj").is_null() {
        return Err(Reason::OtherDevice);
    }
    Library::libmlx5().filter(|libmlx5| libmlx5.0 == provider.0).ok_or(Reason::Bundled)?;
    shuffle::cpu_is_supported().then_some(()).ok_or(Reason::OldCpu)?;
    let mlx5 = Mlx5::get().map_err(|_| Reason::UnknownLayout)?;
    // This function came with the release that began to check a QP's state.
    let settings = Settings::read(!symbol(Some(provider), c"mlx5dv_devx_create_eq").is_null())?;
    // SAFETY: passed on to the caller.
    Ok(Direct::new(mlx5, unsafe { (*device).name }, settings))
}

/// Finds the public end of a `verbs_context`, whose start grows with each release.
///
/// # Safety
/// `start` must point to a `verbs_context` whose `sz` is set.
unsafe fn functions(start: *mut usize) -> Option<*mut Functions> {
    // The size is the last word before the `ibv_context`, which ends the struct.
    let sizes = (size_of::<ContextExtension>() / size_of::<usize>()..TABLE)
        .map(|words| (words, words * size_of::<usize>()));
    // SAFETY: the search ends at `sz`, which is inside the struct.
    unsafe {
        let (words, _) = sizes
            .into_iter()
            .find(|&(words, bytes)| *start.add(words - 1) == bytes + size_of::<ibv_context>())?;
        Some(start.add(words).byte_sub(size_of::<ContextExtension>()).cast())
    }
}

/// Gives a context a provider's functions, and then ours in place of some.
///
/// # Safety
/// As for the function of libibverbs.
#[unsafe(no_mangle)]
unsafe extern "C" fn verbs_set_ops(context: *mut usize, table: *const usize) {
    // A program may hold several copies of libibverbs. The table's library is linked to the right one.
    let provider = Library::holding(table.cast());
    let real = symbol(provider.as_ref(), c"verbs_set_ops");
    // SAFETY: the symbol is the function that the caller meant, and the context is not yet in use.
    unsafe {
        let set_ops =
            transmute::<*mut c_void, unsafe extern "C" fn(*mut usize, *const usize)>(real);
        // libibverbs begins with a table of its own, of functions that fail.
        let is_own = Library::holding(real)
            .zip(provider.as_ref())
            .is_some_and(|(verbs, provider)| verbs.0 == provider.0);
        let Some(public) = functions(context).filter(|_| !is_own) else {
            return set_ops(context, table);
        };
        let before = *public;
        set_ops(context, table);
        if let Some(ours) = replacements(public, &before, table, provider.as_ref()) {
            set_ops(context, ours.as_ptr());
        }
    }
}

/// Records the functions that `table` has just set, and returns a table of ours to replace them.
///
/// # Safety
/// `public` must be a new context, which was `before` until it was given `table`.
unsafe fn replacements(
    public: *mut Functions,
    before: &Functions,
    table: *const usize,
    provider: Option<&Library>,
) -> Option<[usize; TABLE]> {
    // SAFETY: passed on to the caller. The table holds each function that it has set.
    unsafe {
        let (after, address) = (*public, &raw mut (*public).ops);
        let is_first =
            after.ops.create_qp.map(|f| f as usize) != before.ops.create_qp.map(|f| f as usize);
        // A provider may set a few functions again, which leaves the hooks of the others.
        let mut context = match is_first {
            true => Context {
                ops: after.ops,
                extension: after.extension,
                mlx5dv: Mlx5dv::of(provider),
                direct: direct(provider, after.ops.device),
                registers: Default::default(),
                qps: Default::default(),
            },
            false => Context::clone(&*Context::find(address)?),
        };
        let (mut ours, mut hooks) = ([0; TABLE], after);
        let place = |function: usize| (0..TABLE).find(|&at| *table.add(at) == function);
        macro_rules! replace {
            ($part:ident: $($module:ident::$name:ident)+) => {$(
                let [old, new]: [usize; 2] = [before, &after].map(|all| transmute_copy(&all.$part.$name));
                if old != new {
                    context.$part.$name = after.$part.$name;
                    // The assignment checks the hook's type.
                    hooks.$part.$name = Some($module::$name);
                    ours[place(new)?] = transmute_copy(&hooks.$part.$name);
                }
            )+};
        }
        // Of a context that is left, only the QPs are counted.
        if context.direct.is_ok() || report::is_on() {
            replace!(ops: setup::create_qp);
            replace!(extension: setup::create_qp_ex);
        }
        if context.direct.is_ok() {
            replace!(ops: post::post_send post::bind_mw post::post_recv post::post_srq_recv);
            replace!(ops: poll::poll_cq poll::req_notify_cq poll::cq_event);
            replace!(ops: setup::modify_qp setup::destroy_qp setup::resize_cq setup::destroy_cq);
            replace!(ops: setup::destroy_srq setup::dealloc_pd);
            replace!(extension: setup::create_srq_ex setup::create_wq setup::modify_wq setup::destroy_wq);
            replace!(extension: setup::alloc_parent_domain setup::alloc_null_mr);
            // `create_cq_ex` is not shown, but the table is sorted by name.
            if is_first {
                let at = place(transmute_copy(&after.ops.create_cq))? + 1;
                if place(transmute_copy(&after.extension.ibv_create_flow)) == Some(at + 1) {
                    context.extension.create_cq_ex = transmute_copy(&*table.add(at));
                    hooks.extension.create_cq_ex = Some(setup::create_cq_ex);
                    ours[at] = transmute_copy(&hooks.extension.create_cq_ex);
                }
            }
        }
        report::opened_device();
        context.record(address);
        Some(ours)
    }
}
