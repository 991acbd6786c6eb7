//! Moves harts between the root and the pool, through the module.

use khv_abi::ioctl::SetPool;
use khv_client::{BoardNode, Context, Place, Result};
use khv_hartd::policy::Move;

use crate::system::System;

pub struct Root(BoardNode);

impl Root {
    pub fn open() -> Result<Self> {
        BoardNode::open()
            .map(Self)
            .context(|| "this is no KHV guest, and no root that can lend harts")
    }
}

impl System for Root {
    fn make(&mut self, step: Move) -> std::io::Result<bool> {
        let spare = self
            .0
            .harts()?
            .into_iter()
            .filter(|hart| hart.place == Place::Spare);
        let spare = match (step, spare.count() as u64) {
            (Move::Take, 0) => return Ok(false),
            (Move::Take, spare) => spare - 1,
            (Move::Give, spare) => spare + 1,
        };
        self.0.ask(SetPool {
            spare,
            ..Default::default()
        })?;
        Ok(true)
    }
}
