//! What the harts of one guest share.

use core::hint::spin_loop;
use core::slice;
use core::sync::atomic::Ordering::{Acquire, Release};

use khv_abi::vm::{VM_CHUNK_PAGES, VM_ROOT_SIZE, VmPage};
use khv_hypervisor::gstage::GStage;

#[derive(Clone, Copy)]
pub struct Vm {
    pub page: &'static VmPage,
    pub gstage: GStage<'static>,
}

impl Vm {
    /// # Safety
    ///
    /// The page's addresses must be those of tables of the sizes that it gives.
    pub unsafe fn new(page: &'static VmPage) -> Self {
        let (pages, chunks) = (page.pages as usize, (page.pages / VM_CHUNK_PAGES) as usize);
        // SAFETY: by the caller's promise. All the elements are atomic.
        let gstage = unsafe {
            GStage {
                map: slice::from_raw_parts(page.map as _, pages),
                stale: slice::from_raw_parts(page.stale as _, chunks),
                root: slice::from_raw_parts(page.root as _, VM_ROOT_SIZE as usize / 8),
                middle: slice::from_raw_parts(page.middle as _, chunks),
                leaves: slice::from_raw_parts(page.leaves as _, pages),
            }
        };
        Self { page, gstage }
    }

    /// Runs `work` alone among the guest's harts. If the guest is stopped meanwhile, the lock stays
    /// taken until the module makes the page anew.
    pub fn locked<T>(&self, work: impl FnOnce() -> T) -> T {
        // Pairs with the release below.
        while self.page.lock.swap(1, Acquire) != 0 {
            spin_loop();
        }
        let result = work();
        self.page.lock.store(0, Release);
        result
    }
}
