//! The daemon for a PCI function that a guest owns.

use std::process::ExitCode;

use khv_abi::ioctl::{self, FUNCTION_READ, FUNCTION_RESET, FUNCTION_WRITE, IOCTL_FUNCTION};
use khv_abi::refusal::REFUSED_NO_DEVICE;
use khv_client::{Error, GuestNode, Result};
use khv_daemon::{Daemon, Sandbox};
use khv_options::pci::Options;
use khv_pci::{Config, Function};

/// The function, through the module, which lets go of it with the guest.
struct Owned {
    node: GuestNode,
    address: String,
}

impl Owned {
    fn ask(&self, action: u32, offset: u8, width: u8, value: u32) -> Result<ioctl::Function> {
        let name = self.address.as_bytes();
        self.node.ask(ioctl::Function {
            name: std::array::from_fn(|at| name.get(at).copied().unwrap_or(0)),
            action,
            offset: offset.into(),
            width: width.into(),
            value,
            ..Default::default()
        })
    }
}

impl Function for Owned {
    fn read(&self, offset: u8) -> u32 {
        (self.ask(FUNCTION_READ, offset, 4, 0)).map_or(u32::MAX, |it| it.value)
    }

    fn write(&mut self, offset: u8, width: u8, value: u32) {
        if let Err(error) = self.ask(FUNCTION_WRITE, offset, width, value) {
            tracing::debug!("a write at {offset:#x} is lost: {}", error.message());
        }
    }

    fn reset(&mut self) {
        if let Err(error) = self.ask(FUNCTION_RESET, 0, 0, 0) {
            tracing::warn!(
                "the guest's reset of {} failed: {}",
                self.address,
                error.message()
            );
        }
    }
}

fn main() -> ExitCode {
    khv_daemon::main("pci", &[], |options: Options| {
        let daemon = Daemon::for_options(&options)?;
        let (guest, slot) = daemon.guest().ok_or(
            Error::invalid("only a KHV guest can own a PCI function").remedy("give --guest"),
        )?;
        let function = Owned {
            node: GuestNode::open(guest)?,
            address: options.function,
        };
        let found =
            function
                .ask(FUNCTION_READ, 0, 4, 0)
                .map_err(|error| match error.refusal().reason {
                    REFUSED_NO_DEVICE => error
                        .reworded(format!(
                            "guest {guest} owns no PCI function {:?}",
                            function.address
                        ))
                        .remedy(
                            "create it with --device; after a kexec of the root, create it again",
                        ),
                    _ => error,
                })?;
        let config = Config::new(function, found.sizes, slot.keepsake());
        daemon
            .sandbox(Sandbox::new().ioctls(&[IOCTL_FUNCTION]))
            .serve_function(config)
    })
}
