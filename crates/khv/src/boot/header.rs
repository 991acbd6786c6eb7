//! A guest's machine as a C header, for an RTOS that does not read a device tree.

use khv_abi::MAX_SLOTS;
use khv_abi::window::{SOURCE_POWER_BUTTON, WINDOW_PCI};

use super::image::TREE_SIZE;
use super::map::UART_CLOCK;
use super::tree::Machine;

impl Machine<'_> {
    /// The header. Its numbers have no suffix, so that assembly and linker scripts can use them.
    pub fn header(&self) -> String {
        let mut text = String::new();
        let mut define =
            |name: &str, value: String| text += &format!("#define KHV_{name} {value}\n");
        let hex = |number: u64| format!("{number:#x}");
        let private_end = self.memory.end - self.shared;

        define("MEMORY_BASE", hex(self.memory.start));
        define("MEMORY_SIZE", hex(self.memory.end - self.memory.start));
        define("TREE_BASE", hex(private_end - TREE_SIZE));
        if self.shared != 0 {
            define("SHARED_BASE", hex(private_end));
            define("SHARED_SIZE", hex(self.shared));
        }
        define("HARTS", self.harts.to_string());
        define("TIMEBASE_FREQUENCY", self.cpus.timebase.to_string());
        if let Some(files) = self.files {
            define("APLIC_BASE", hex(self.map.plic.start));
            define("APLIC_SOURCES", self.sources.to_string());
            for (hart, &address) in files.addresses.iter().enumerate() {
                define(&format!("IMSIC{hart}_BASE"), hex(address));
            }
        } else {
            let context = if self.map.has_m_contexts {
                "(2 * (hart) + 1)"
            } else {
                "(hart)"
            };
            define("PLIC_BASE", hex(self.map.plic.start));
            define("PLIC_SOURCES", self.sources.to_string());
            define("PLIC_CONTEXT(hart)", context.into());
        }
        if self.functions.is_some() {
            define("PCI_BASE", hex(self.map.in_window(WINDOW_PCI)));
        }
        define("POWER_BUTTON_IRQ", SOURCE_POWER_BUTTON.to_string());
        define("UART_CLOCK", UART_CLOCK.to_string());
        define(
            "VIRTIO_VERSION",
            if self.legacy_virtio { "1" } else { "2" }.into(),
        );

        let fixed = [
            ("UART".into(), self.first_uart()),
            ("RTC".into(), self.map.clock),
        ];
        let slots = (0..MAX_SLOTS as u32).filter(|&slot| !self.is_uart(slot));
        let slots = slots.map(|slot| (format!("VIRTIO{slot}"), Some(self.map.slot(slot))));
        let owned = (0..).zip(self.owned).map(|(index, device)| {
            let place = device.registers.first().map(|it| (it.start, device.source));
            (format!("DEVICE{index}"), place)
        });
        for (name, place) in fixed.into_iter().chain(slots).chain(owned) {
            if let Some((base, source)) = place {
                define(&format!("{name}_BASE"), hex(base));
                define(&format!("{name}_IRQ"), source.to_string());
            }
        }
        for (index, channel) in (0..).zip(self.channels) {
            let (registers, source) = self.map.channel(index);
            for (part, value) in [
                ("NAME", format!("\"{}\"", channel.name)),
                ("REGISTERS", hex(registers)),
                ("MEMORY", hex(channel.memory.start)),
                ("SIZE", hex(channel.memory.end - channel.memory.start)),
                ("IRQ", source.to_string()),
            ] {
                define(&format!("CHANNEL{index}_{part}"), value);
            }
        }
        if self.watchdog.is_some() {
            define("WATCHDOG_BASE", hex(self.map.watchdog()));
        }
        format!(
            "/*\n * A KHV guest's machine, from `khv show --header`. A bare-metal guest that is created\n \
             * again has the same map with --memory-base {:#x}, or if its kernel is an ELF\n \
             * file that is linked for that address.\n */\n\
             #ifndef KHV_MACHINE_MAP_H\n#define KHV_MACHINE_MAP_H\n\n{text}\n#endif\n",
            self.memory.start
        )
    }
}
