//! The guest's page, which a daemon can only read.

use std::fs::File;
use std::mem::offset_of;
use std::sync::atomic::Ordering::Relaxed;

use khv_abi::ioctl::MAP_GUEST_PAGE;
use khv_abi::pages::GuestPage;
use khv_client::Context;

use crate::Result;
use crate::area::Area;

pub(super) struct Page(Area);

impl Page {
    pub fn map(node: &File) -> Result<Self> {
        let words = Area::map_read_only(node, MAP_GUEST_PAGE, size_of::<GuestPage>());
        words.map(Self).doing("map the guest's page")
    }

    /// The field at this offset.
    pub fn word(&self, offset: usize) -> u64 {
        self.0[offset / 8].load(Relaxed)
    }

    /// The guest's addresses of its harts' interrupt files.
    pub fn files(&self) -> Vec<u64> {
        let words = (offset_of!(GuestPage, files)..).step_by(8);
        let words = words.take(khv_abi::MAX_GUEST_HARTS as usize);
        words
            .map(|at| self.word(at))
            .take_while(|&it| it != 0)
            .collect()
    }

    pub fn has_feature(&self, feature: u64) -> bool {
        self.word(offset_of!(GuestPage, features)) & feature != 0
    }

    pub fn has_trait(&self, wanted: u32) -> bool {
        self.word(offset_of!(GuestPage, traits)) & u64::from(wanted) != 0
    }
}
