//! The one setting in the firmware's image.

use khv_abi::POOL_SETTING;
use khv_client::{Error, Result};

use crate::board::check_size;

/// Sets how much memory the firmware in `image` sets aside for guests. With 0 it takes none.
pub fn set_pool(image: &mut [u8], size: u64) -> Result<()> {
    if size != 0 {
        check_size("pool", size)?;
    }
    let holds_setting =
        |(_, bytes): &(usize, &[u8])| bytes.starts_with(&POOL_SETTING.to_le_bytes());
    let found = Vec::from_iter(
        image
            .windows(16)
            .enumerate()
            .filter(holds_setting)
            .map(|it| it.0),
    );
    let [at] = found[..] else {
        return Err(
            Error::invalid("it is not one copy of a KHV firmware that has this setting")
                .remedy("give the fw_dynamic.bin of the package khv-firmware"),
        );
    };
    image[at + 8..at + 16].copy_from_slice(&size.to_le_bytes());
    Ok(())
}
