//! Moves harts between the root and the pool, through the module.

use std::fs::File;

use anyhow::{Context, Result, bail};
use khv_abi::ioctl::{self, Harts, Info, SetPool};
use khv_abi::sbi::HART_PARKED;
use khv_hartd::policy::Move;

pub struct Root(File);

impl Root {
    pub fn open() -> Result<Self> {
        let file = File::options().read(true).write(true).open("/dev/khv").context(
            "this is no KHV guest, and /dev/khv cannot be opened (`khv doctor` says how to fix that)",
        )?;
        let mut info = Info::default();
        ioctl::call(&file, &mut info).context("cannot query /dev/khv")?;
        if info.abi_version != khv_abi::ABI_VERSION || info.problem.reason != 0 {
            bail!("this board cannot lend harts\n  `khv doctor` says why, and how to fix it");
        }
        Ok(Self(file))
    }
}

impl super::System for Root {
    fn make(&mut self, step: Move) -> std::io::Result<bool> {
        let mut list = Harts::default();
        ioctl::call(&self.0, &mut list)?;
        let spare = list
            .harts
            .iter()
            .filter(|hart| hart.place == HART_PARKED && hart.reserved_for == 0);
        let spare = match (step, spare.count() as u64) {
            (Move::Take, 0) => return Ok(false),
            (Move::Take, spare) => spare - 1,
            (Move::Give, spare) => spare + 1,
        };
        ioctl::call(
            &self.0,
            &mut SetPool {
                spare,
                ..Default::default()
            },
        )
        .map(|()| true)
    }
}
