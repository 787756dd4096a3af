//! Which QPs share a CQ or an SRQ, and leaving them to libmlx5 together.
//!
//! A queue can be left only while nothing has been posted to it. One that has had a post stays ours,
//! which changes no result: its ring and its doorbell record hold what libmlx5 would have put there.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard};

use mlx5_direct::ffi::ibv_cq;

use crate::attach::Attached;
use crate::context::lock;
use crate::cq::{Cq, Owner};
use crate::qp::Qp;
use crate::report::{self, Reason};
use crate::srq::Srq;
use crate::table::Entry;

/// The QPs of a CQ or an SRQ, by their addresses.
#[derive(Default)]
struct Users {
    qps: BTreeMap<usize, Arc<Qp>>,
    /// Those of a CQ that have a queue of ours.
    ours: BTreeSet<usize>,
    /// The calls in which libmlx5 may move a CQ's CQEs while polls of ours go on.
    cleanings: usize,
    /// Why a new QP of this queue is left.
    left: Option<Reason>,
}

/// Its lock also orders the making of our state, and the changes of a CQ's mark of being exported.
/// A poller may take it, so its holder waits for no queue's lock.
pub(crate) struct Sharing {
    /// By the address of the CQ's or the SRQ's state.
    users: BTreeMap<usize, Users>,
    /// The QPs of each user index of each context, oldest first. All but the last have been destroyed,
    /// and are having their CQEs removed.
    owners: BTreeMap<(usize, u32), Vec<Arc<Qp>>>,
    /// Extended CQs whose mutex libibverbs has yet to initialise, by their object's address.
    pub(crate) new_cqs: BTreeMap<usize, Arc<Cq>>,
    /// The CQs of XRC and tag-matching SRQs, by the address of the SRQ's state.
    pub(crate) srq_cqs: BTreeMap<usize, Arc<Cq>>,
}

pub(crate) fn sharing() -> MutexGuard<'static, Sharing> {
    static SHARING: Mutex<Sharing> = Mutex::new(Sharing {
        users: BTreeMap::new(),
        owners: BTreeMap::new(),
        new_cqs: BTreeMap::new(),
        srq_cqs: BTreeMap::new(),
    });
    lock(&SHARING)
}

fn key<T>(state: &Arc<T>) -> usize {
    Arc::as_ptr(state).addr()
}

fn keys(qp: &Qp) -> impl Iterator<Item = usize> {
    qp.cqs.iter().map(key).chain(qp.queues.srq.as_ref().map(key))
}

fn index(qp: &Qp) -> (usize, u32) {
    (key(&qp.context), qp.name.uidx)
}

/// Has each CQ of `qps` know which of the `owners` of an index complete on it.
fn tell_cqs<'a>(qps: impl Iterator<Item = &'a Arc<Qp>>, uidx: u32, owners: &[Arc<Qp>]) {
    for cq in qps.flat_map(|qp| &qp.cqs) {
        let known = &mut *lock(&cq.owners);
        known.retain(|owner| owner.name.uidx != uidx);
        let is_here = |owner: &&Arc<Qp>| owner.cqs.iter().any(|its| Arc::ptr_eq(its, cq));
        known.extend(owners.iter().filter(is_here).map(|owner| Owner {
            name: owner.name,
            entry: owner.entry(),
            is_stopping: owner.is_stopping.load(Relaxed),
            copies: lock(&owner.copies).clone(),
        }));
    }
}

impl Sharing {
    /// Brings up to date what a poll finds under a QP's index.
    pub(crate) fn publish(&mut self, qp: &Arc<Qp>) {
        let owners = self.owners.get(&index(qp)).map_or(&[][..], Vec::as_slice);
        let (table, uidx, qps) = (qp.context.qps(), qp.name.uidx, owners.iter().chain([qp]));
        let first = owners.iter().find(|owner| owner.entry() != Entry::NONE);
        // A poll that finds the index stopping asks its CQ, so the CQs learn first and forget last.
        if first.is_some_and(|owner| owner.is_stopping.load(Relaxed)) {
            tell_cqs(qps, uidx, owners);
            table.set(uidx, Entry::STOPPING);
        } else {
            table.set(uidx, first.map_or(Entry::NONE, |owner| owner.entry()));
            tell_cqs(qps, uidx, &[]);
        }
        let exists = owners.iter().any(|owner| Arc::ptr_eq(owner, qp));
        self.count_as_ours(qp, exists && qp.entry() != Entry::NONE);
    }

    fn count_as_ours(&mut self, qp: &Arc<Qp>, is_ours: bool) {
        for cq in &qp.cqs {
            let ours = &mut self.users.entry(key(cq)).or_default().ours;
            _ = if is_ours { ours.insert(key(qp)) } else { ours.remove(&key(qp)) };
            if ours.is_empty() {
                cq.set_has_ours(false);
            }
        }
    }

    /// Has a CQ's polls look for our queues, if it has any. Returns `false` if that must wait for
    /// libmlx5, unless it `is_late`.
    pub(crate) fn admit(&self, cq: &Arc<Cq>, is_late: bool) -> bool {
        let Users { ours, cleanings, .. } = &self.users[&key(cq)];
        let may = ours.is_empty() || *cleanings == 0 || is_late;
        if may {
            cq.set_has_ours(!ours.is_empty());
        }
        may
    }

    /// Returns whether a CQ has a queue of ours. If not, none is admitted until [`Self::end_cleaning`].
    pub(crate) fn start_cleaning(&mut self, cq: &Arc<Cq>) -> bool {
        let users = self.users.entry(key(cq)).or_default();
        users.cleanings += usize::from(users.ours.is_empty());
        !users.ours.is_empty()
    }

    pub(crate) fn end_cleaning(&mut self, cq: &Arc<Cq>) {
        self.users.entry(key(cq)).and_modify(|users| users.cleanings -= 1);
    }

    /// Whether a destroyed QP whose CQEs would pass for this one's is still having them removed.
    pub(crate) fn has_namesake(&self, qp: &Qp) -> bool {
        self.owners
            .get(&index(qp))
            .is_some_and(|owners| owners.iter().any(|old| old.name == qp.name))
    }

    /// Adds a new QP, which is left if there is a `reason`, or if one of its queues has been.
    pub(crate) fn add(&mut self, qp: &Arc<Qp>, reason: Option<Reason>) {
        self.notice_exports(qp);
        let mut inherited = None;
        for queue in keys(qp) {
            let users = self.users.entry(queue).or_default();
            users.qps.insert(key(qp), qp.clone());
            inherited = inherited.or(users.left);
        }
        report::made_qp();
        self.owners.entry(index(qp)).or_default().push(qp.clone());
        self.publish(qp);
        if let Some(reason) = reason.or(inherited) {
            self.spread(vec![(qp.clone(), reason)]);
        }
    }

    pub(crate) fn remove(&mut self, qp: &Arc<Qp>) {
        for queue in keys(qp) {
            self.users.entry(queue).or_default().qps.remove(&key(qp));
        }
        let mut owners = self.owners.remove(&index(qp)).unwrap_or_default();
        owners.retain(|owner| !Arc::ptr_eq(owner, qp));
        self.owners.extend((!owners.is_empty()).then(|| (index(qp), owners)));
        self.publish(qp);
    }

    /// Has the CQEs of a QP that was stopping polled as before.
    pub(crate) fn resume(&mut self, qp: &Arc<Qp>) {
        qp.is_stopping.store(false, Relaxed);
        *lock(&qp.copies) = Arc::default();
        self.publish(qp);
    }

    /// Forgets a CQ or an SRQ that has been destroyed.
    pub(crate) fn forget<T>(&mut self, queue: &Arc<T>) {
        self.users.remove(&key(queue));
        self.srq_cqs.remove(&key(queue));
    }

    /// Returns the state that has been made for a CQ, which is attached from now on.
    ///
    /// # Safety
    /// The CQ must be live, and the program's.
    pub(crate) unsafe fn claim(&mut self, object: *mut ibv_cq) -> Option<Arc<Cq>> {
        // SAFETY: passed on to the caller.
        unsafe {
            Cq::clone_of(object)
                .or_else(|| self.new_cqs.remove(&object.addr()).inspect(|cq| cq.attach(object)))
        }
    }

    /// Keeps libmlx5 from removing CQEs by marking a CQ as exported. Returns `false` if the program
    /// has exported the CQ, whose CQEs then stay where they are.
    pub(crate) fn hide(&mut self, cq: &Cq) -> bool {
        if cq.hides.fetch_add(1, Relaxed) == 0 {
            cq.is_hidden.store(!cq.words.is_exported(), Relaxed);
            cq.words.set_exported(true);
        }
        cq.is_hidden.load(Relaxed)
    }

    pub(crate) fn reveal(&mut self, cq: &Cq) {
        if cq.hides.fetch_sub(1, Relaxed) == 1 {
            cq.words.set_exported(!cq.is_hidden.swap(false, Relaxed));
        }
    }

    /// A program that looks `mlx5dv_init_obj` up by itself passes our hook, but marks the CQ.
    pub(crate) fn notice_exports(&mut self, qp: &Qp) {
        for cq in qp.cqs.iter().filter(|cq| cq.words.is_exported() && !cq.is_hidden.load(Relaxed)) {
            self.leave_cq(cq, Reason::Exported);
        }
    }

    pub(crate) fn leave_qp(&mut self, qp: Arc<Qp>, reason: Reason) {
        self.spread(vec![(qp, reason)]);
    }

    pub(crate) fn leave_cq(&mut self, cq: &Arc<Cq>, reason: Reason) {
        let qps = self.mark(key(cq), reason);
        self.spread(qps);
    }

    pub(crate) fn leave_srq(&mut self, srq: &Arc<Srq>, reason: Reason) {
        if srq.try_leave() {
            let qps = self.mark(key(srq), reason);
            self.spread(qps);
        }
    }

    /// Returns the QPs that are left with a queue, the first time that the queue is left.
    fn mark(&mut self, queue: usize, reason: Reason) -> Vec<(Arc<Qp>, Reason)> {
        let users = self.users.entry(queue).or_default();
        if users.left.is_some() {
            return Vec::new();
        }
        users.left = Some(reason);
        let qps: Vec<_> = users.qps.values().cloned().collect();
        qps.iter().for_each(|qp| self.publish(qp));
        qps.into_iter().filter(|qp| is_anyones(qp, qp.is_shared)).map(|qp| (qp, reason)).collect()
    }

    fn spread(&mut self, mut qps: Vec<(Arc<Qp>, Reason)>) {
        while let Some((qp, reason)) = qps.pop() {
            let is_stopping = qp.is_stopping.load(Relaxed);
            // SAFETY: a QP is stopping from before its object is destroyed until it is removed.
            if is_stopping || !unsafe { qp.try_leave() } || qp.is_reported.swap(true, Relaxed) {
                continue;
            }
            report::left_qp(qp.name.qpn, reason);
            self.publish(&qp);
            let srq = qp
                .queues
                .srq
                .iter()
                .filter(|srq| is_anyones(&qp, srq.is_shared) && srq.try_leave());
            for queue in qp.cqs.iter().map(key).chain(srq.map(key)) {
                qps.extend(self.mark(queue, Reason::Shares));
            }
        }
    }
}

/// Whether any thread may leave a queue. One in a thread domain has no lock against its own thread.
fn is_anyones(qp: &Qp, is_shared: bool) -> bool {
    is_shared || !qp.direct.settings.is_threaded
}
