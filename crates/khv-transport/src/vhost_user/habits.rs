//! What real frontends do beside the specification, and the mistakes that their users make.

use vhost::vhost_user::message::FrontendReq as Request;

use crate::Device;
use crate::message::Message;

/// Where the configuration space starts among virtio-mmio's registers.
const MMIO_CONFIG: usize = 0x100;

/// What a refused SET_VRING_ADDR nearly always means: QEMU leaves private memory out of its table.
pub(super) const UNSHARED: &str = "the ring is not in memory that the frontend shares; share all \
    of the guest's memory, in QEMU with `-object memory-backend-memfd,id=mem,size=SIZE,share=on \
    -M memory-backend=mem`, in cloud-hypervisor with `--memory shared=on`";

/// cloud-hypervisor up to version 50 counts its offsets into `config` from 0x100.
pub(super) fn config_offset(offset: u32, config: &[u8]) -> usize {
    match (offset as usize).checked_sub(MMIO_CONFIG) {
        Some(offset) if config.len() <= MMIO_CONFIG => offset,
        _ => offset as usize,
    }
}

/// Linux's virtio_uml sends room for more regions than it uses, which `vhost` would refuse.
pub(super) fn trim_memory_table(message: &mut Message) -> Result<(), String> {
    let regions = u32::from_ne_bytes(message.field(0)?);
    message.body.truncate(8 + 32 * regions as usize);
    Ok(())
}

/// Refuses a message about a queue that `device` lacks, with the remedy.
pub(super) fn check_queue(
    request: Request,
    message: &Message,
    device: &dyn Device,
) -> Result<(), String> {
    let queue = match request {
        Request::SET_VRING_KICK | Request::SET_VRING_CALL | Request::SET_VRING_ERR => {
            u64::from_ne_bytes(message.field(0)?) as u32 & 0xff
        }
        Request::SET_VRING_NUM
        | Request::SET_VRING_ADDR
        | Request::SET_VRING_BASE
        | Request::GET_VRING_BASE
        | Request::SET_VRING_ENABLE => u32::from_ne_bytes(message.field(0)?),
        _ => return Ok(()),
    };
    let count = device.queue_count();
    if queue < count.into() {
        return Ok(());
    }
    let wanted = u16::try_from(queue).map_or(u16::MAX, |queue| queue.saturating_add(1));
    let remedy = shortage(device, wanted);
    Err(format!(
        "there is no queue {queue}; the device has {count}; {remedy}"
    ))
}

/// QEMU never says how many queues it wants. If there are too few, it hangs up on hearing that.
pub(super) fn explain_departure(device: &dyn Device) {
    let count = device.queue_count();
    let remedy = shortage(device, count.saturating_add(1));
    tracing::warn!("a frontend left on hearing that the number of queues is {count}; {remedy}");
}

fn shortage(device: &dyn Device, wanted: u16) -> String {
    let remedy = device.queue_shortage(wanted);
    remedy.unwrap_or_else(|| "give the frontend fewer queues".into())
}
