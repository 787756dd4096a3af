//! The all-gather through the launcher's PMIx server. The client library is loaded at run time.

#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;
use std::{process, ptr, slice, thread};

use libloading::os::unix::{self, RTLD_GLOBAL, RTLD_NOW};

use super::{Call, MAX_CONTRIBUTION, failed};
use crate::error::Result;
use crate::wait::Deadline;

const PMIX_SUCCESS: c_int = 0;
const PMIX_OPERATION_SUCCEEDED: c_int = -157;
const PMIX_BOOL: u16 = 1;
const PMIX_BYTE_OBJECT: u16 = 27;
const PMIX_GLOBAL: u8 = 3;
const PMIX_COLLECT_DATA: &CStr = c"pmix.collect";

/// After a fence has timed out, the time allowed for finding the ranks that did join.
const GRACE: Duration = Duration::from_secs(3);

#[derive(Clone, Copy)]
#[repr(C)]
struct Proc {
    nspace: [u8; 256],
    rank: u32,
}

#[repr(C)]
struct Value {
    kind: u16,
    data: Data,
}

#[repr(C)]
union Data {
    flag: bool,
    bo: ByteObject,
    largest: [usize; 3],
}

#[derive(Clone, Copy)]
#[repr(C)]
struct ByteObject {
    bytes: *const u8,
    size: usize,
}

#[repr(C)]
struct Info {
    key: [u8; 512],
    flags: u32,
    value: Value,
}

type OnDone = unsafe extern "C" fn(c_int, *mut c_void);
type OnValue = unsafe extern "C" fn(c_int, *mut Value, *mut c_void);

macro_rules! library {
    ($(fn $name:ident($($argument:ty),*) -> $result:ty;)+) => {
        #[allow(non_snake_case)]
        pub(super) struct Library {
            $($name: unsafe extern "C" fn($($argument),*) -> $result,)+
            _handle: unix::Library,
        }

        impl Library {
            /// Each function's name, result and arguments, as Rust spells them.
            #[cfg(test)]
            const PROTOTYPES: &[(&str, &str, &[&str])] =
                &[$((stringify!($name), stringify!($result), &[$(stringify!($argument)),*])),+];

            fn open() -> Result<Self, libloading::Error> {
                // Older releases have plug-ins, which look for the library's symbols globally.
                // SAFETY: the library's initialisers have no precondition.
                let handle = unsafe { unix::Library::open(Some("libpmix.so.2"), RTLD_NOW | RTLD_GLOBAL) }?;
                Ok(Self {
                    // SAFETY: `_handle` keeps the library loaded, and a test checks each type.
                    $($name: unsafe { *handle.get(stringify!($name).as_bytes())? },)+
                    _handle: handle,
                })
            }
        }
    };
}

library! {
    fn PMIx_Init(*mut Proc, *mut Info, usize) -> c_int;
    fn PMIx_Finalize(*const Info, usize) -> c_int;
    fn PMIx_Put(u8, *const c_char, *mut Value) -> c_int;
    fn PMIx_Commit() -> c_int;
    fn PMIx_Fence_nb(*const Proc, usize, *const Info, usize, OnDone, *mut c_void) -> c_int;
    fn PMIx_Get_nb(*const Proc, *const c_char, *const Info, usize, OnValue, *mut c_void) -> c_int;
    fn PMIx_Error_string(c_int) -> *const c_char;
}

pub(super) fn load() -> Result<&'static Library> {
    static LIBRARY: OnceLock<Result<Library, libloading::Error>> = OnceLock::new();
    LIBRARY.get_or_init(Library::open).as_ref().map_err(|why| {
        failed(format_args!(
            "the launcher offers PMIx, but its library will not load ({why}): install it, on Debian \
             with `apt install libpmix2`, or set MASTER_ADDR and MASTER_PORT"
        ))
    })
}

/// This process's PMIx name, and the id of the process that connected.
static SESSION: OnceLock<Result<(Proc, u32)>> = OnceLock::new();

/// mpirun treats an exit without this call as a crash. It runs only at exit, since an MPI library
/// in this process may need PMIx later, and not every release can connect twice.
extern "C" fn finalize() {
    if let (Some(Ok((_, owner))), Ok(library)) = (SESSION.get(), load())
        && *owner == process::id()
    {
        // SAFETY: it balances the one `PMIx_Init`, and has no directives.
        unsafe { (library.PMIx_Finalize)(ptr::null(), 0) };
    }
}

type Answer = (usize, Option<Vec<u8>>);

/// What a non-blocking call needs until its callback, which may come long after a time-out.
struct Context {
    rank: usize,
    answers: Sender<Answer>,
    proc: Proc,
    key: CString,
    collect: Info,
}

unsafe extern "C" fn on_done(status: c_int, context: *mut c_void) {
    // SAFETY: passed on to the caller.
    unsafe { on_value(status, ptr::null_mut(), context) }
}

/// # Safety
/// `context` must be a leaked `Box<Context>`, and `value` null or valid.
unsafe extern "C" fn on_value(status: c_int, value: *mut Value, context: *mut c_void) {
    // SAFETY: passed on to the caller.
    let (context, value) = unsafe { (Box::from_raw(context.cast::<Context>()), value.as_ref()) };
    let value = value.filter(|value| status == PMIX_SUCCESS && value.kind == PMIX_BYTE_OBJECT);
    // SAFETY: the kind says which member is live, and the library owns that many bytes.
    let bytes = value.and_then(|value| unsafe {
        let ByteObject { bytes, size } = value.data.bo;
        let is_ours = !bytes.is_null() && (1..=MAX_CONTRIBUTION + 1).contains(&size);
        is_ours.then(|| slice::from_raw_parts(bytes, size)[1..].to_vec())
    });
    let _ = context.answers.send((context.rank, bytes));
}

impl Library {
    pub(super) fn all_gather(&'static self, call: Call<'_>) -> Result<Vec<Vec<u8>>> {
        static ROUND: AtomicU32 = AtomicU32::new(0);
        let key = format!("mlx5-transport.v1.{}", ROUND.fetch_add(1, Ordering::Relaxed));
        let key = CString::new(key).expect("the key has no NUL");
        let me = self.publish_within(&key, call)?;
        let new_context = |rank: usize, answers: &Sender<Answer>| {
            let value = Value { kind: PMIX_BOOL, data: Data { flag: true } };
            let mut collect = Info { key: [0; 512], flags: 0, value };
            collect.key[..PMIX_COLLECT_DATA.count_bytes()]
                .copy_from_slice(PMIX_COLLECT_DATA.to_bytes());
            let (proc, key) = (Proc { rank: rank as u32, ..me }, key.clone());
            Box::into_raw(Box::new(Context { rank, answers: answers.clone(), proc, key, collect }))
        };

        // The fence only fetches in bulk. The gets that follow show which ranks have joined.
        let (answers, fenced) = mpsc::channel();
        let context = new_context(call.rank, &answers);
        // SAFETY: the context lives until the callback, which comes only if the call succeeds.
        unsafe {
            let collect = &raw const (*context).collect;
            let status = (self.PMIx_Fence_nb)(ptr::null(), 0, collect, 1, on_done, context.cast());
            if status != PMIX_SUCCESS {
                on_done(status, context.cast());
                self.check("PMIx_Fence_nb", status)?;
            }
        }
        next(&fenced, call.deadline);

        let (answers, values) = mpsc::channel();
        for rank in (0..call.size).filter(|&rank| rank != call.rank) {
            let context = new_context(rank, &answers);
            // SAFETY: as above.
            unsafe {
                let (proc, key) = (&raw const (*context).proc, (*context).key.as_ptr());
                let status =
                    (self.PMIx_Get_nb)(proc, key, ptr::null(), 0, on_value, context.cast());
                if status != PMIX_SUCCESS {
                    on_done(status, context.cast());
                }
            }
        }
        drop(answers);
        let mut table = vec![None; call.size];
        table[call.rank] = Some(call.bytes.to_vec());
        while let Some((rank, bytes)) = next(&values, call.deadline.extended(GRACE)) {
            table[rank] = bytes;
        }
        call.complete(table)
    }

    /// The calls that publish have no time-out, so they run on a thread that can be abandoned.
    fn publish_within(&'static self, key: &CStr, call: Call<'_>) -> Result<Proc> {
        // PMIx drops an empty value, so each value starts with a spare byte.
        let (key, bytes) = (key.to_owned(), [&[0], call.bytes].concat());
        let (sender, published) = mpsc::channel();
        thread::Builder::new()
            .spawn(move || sender.send(self.publish(&key, &bytes)).ok())
            .map_err(|error| failed(format_args!("cannot start a thread for PMIx: {error}")))?;
        next(&published, call.deadline.extended(GRACE)).unwrap_or_else(|| {
            let timeout = call.deadline.timeout;
            Err(failed(format_args!("the launcher's PMIx server did not answer in {timeout:?}")))
        })
    }

    fn publish(&self, key: &CStr, bytes: &[u8]) -> Result<Proc> {
        let (me, _) = SESSION.get_or_init(|| self.connect()).clone()?;
        let bo = ByteObject { bytes: bytes.as_ptr(), size: bytes.len() };
        let mut value = Value { kind: PMIX_BYTE_OBJECT, data: Data { bo } };
        // SAFETY: the library is initialised, and copies the key and the value.
        self.check("PMIx_Put", unsafe { (self.PMIx_Put)(PMIX_GLOBAL, key.as_ptr(), &mut value) })?;
        // SAFETY: the library is initialised.
        self.check("PMIx_Commit", unsafe { (self.PMIx_Commit)() })?;
        Ok(me)
    }

    fn connect(&self) -> Result<(Proc, u32)> {
        let mut me = Proc { nspace: [0; 256], rank: 0 };
        // SAFETY: `me` is writable, and there are no directives.
        self.check("PMIx_Init", unsafe { (self.PMIx_Init)(&mut me, ptr::null_mut(), 0) })?;
        // SAFETY: the function does not unwind.
        unsafe { libc::atexit(finalize) };
        Ok((me, process::id()))
    }

    fn check(&self, call: &str, status: c_int) -> Result<()> {
        if matches!(status, PMIX_SUCCESS | PMIX_OPERATION_SUCCEEDED) {
            return Ok(());
        }
        // SAFETY: the function returns a static C string for any status.
        let text = unsafe { CStr::from_ptr((self.PMIx_Error_string)(status)) }.to_string_lossy();
        Err(failed(format_args!(
            "{call} failed with {text}: see whether the launcher is alive, and libpmix fits its PMIx"
        )))
    }
}

fn next<T>(receiver: &Receiver<T>, deadline: Deadline) -> Option<T> {
    receiver.recv_timeout(deadline.left().unwrap_or_default()).ok()
}

#[cfg(test)]
mod tests;
