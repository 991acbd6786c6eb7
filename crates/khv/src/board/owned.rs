//! Giving a guest one of the SoC's own devices, or a PCI function.

use std::collections::BTreeMap;
use std::fs;
use std::io::Read;
use std::ops::Range;
use std::path::{Path, PathBuf};

use khv_abi::ioctl::{
    AddDevice, Clocks, DEVICE_MESSAGES_SUFFICE, DEVICE_NAME_SIZE, DEVICE_NEEDS_FENCE, Status,
};
use khv_abi::refusal::{NO_FENCE_FOUND, REFUSED_NO_FENCE, Refusal};
use khv_client::{Context, Error, Result};
use serde::{Deserialize, Serialize};

use super::handle::Board;
use super::tree::{ROOT_TREE, number, parent, registers, strings, windows};

const PAGE: u64 = 4096;
const PCI_DEVICES: &str = "/sys/bus/pci/devices";

/// A device tree does not say which devices can do DMA, so all count as able but these.
const WITHOUT_DMA: &[&str] = &[
    "google,goldfish-rtc",
    "ns16550",
    "ns16550a",
    "snps,dw-apb-uart",
    "sifive,gpio0",
    "sifive,i2c0",
    "sifive,pwm0",
    "sifive,spi0",
    "sifive,uart0",
];

/// Parts of the names of properties that are written anew, or point to nodes that stay the root's.
const NOT_COPIED: &[&str] = &[
    "interrupt",
    "phandle",
    "clocks",
    "assigned-clock",
    "reset",
    "pinctrl",
    "power-domain",
    "dma",
    "gpios",
    "supply",
    "iommu",
    "phys",
    "iopmp",
];

/// A device that a guest owns, as its tree is to describe it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Owned {
    /// Its node's path in the root's tree, or its PCI address.
    pub path: String,
    /// Its registers.
    pub registers: Vec<Range<u64>>,
    /// Its interrupt's source in the guest's PLIC, or 0.
    pub source: u32,
    /// The node's other properties.
    pub properties: BTreeMap<String, Vec<u8>>,
    /// Its clocks' rates, in hertz.
    #[serde(default)]
    pub clocks: Vec<u64>,
    /// For a PCI function: the address that the BAR of each of its registers holds.
    #[serde(default)]
    pub bus_addresses: Vec<u64>,
}

/// The pages that a node's registers lie in.
fn pages(node: &Path) -> Vec<Range<u64>> {
    let pages = |it: Range<u64>| it.start / PAGE..it.end.div_ceil(PAGE);
    registers(node).into_iter().map(pages).collect()
}

/// Refuses a node that is not there, or that PMP could not fence in.
fn check_node(path: &str) -> Result<PathBuf> {
    let node = Path::new(ROOT_TREE).join(path.trim_start_matches('/'));
    let own = pages(&node);
    if path.contains("..") || own.is_empty() {
        return Err(
            Error::invalid("the root's device tree has no such node with registers").remedy(
                format!("give a path under {ROOT_TREE}, such as /soc/rtc@101000"),
            ),
        );
    }
    for sibling in fs::read_dir(node.join(".."))? {
        let name = sibling?.file_name();
        let overlaps = |other: &Range<u64>| {
            own.iter()
                .any(|it| it.start < other.end && other.start < it.end)
        };
        if node.file_name() != Some(&name)
            && pages(&node.with_file_name(&name)).iter().any(overlaps)
        {
            return Err(Error::invalid(format!(
                "it shares a 4 KiB page with {}, and PMP cannot tell them apart",
                name.display()
            ))
            .remedy("pick a device whose registers have pages of their own"));
        }
    }
    Ok(node)
}

/// A PCI function's memory BARs, each with its number.
fn bars(folder: &Path) -> Vec<(usize, Range<u64>)> {
    const MEMORY: u64 = 0x200;

    let resources = fs::read_to_string(folder.join("resource")).unwrap_or_default();
    let bar = |(bar, line): (usize, &str)| {
        let numbers = line.split(' ').map(|word| word.trim_start_matches("0x"));
        let numbers = numbers.filter_map(|digits| u64::from_str_radix(digits, 16).ok());
        match numbers.collect::<Vec<_>>()[..] {
            [first, last, flags] if flags & MEMORY != 0 => {
                Some((bar, first..last.max(first).saturating_add(1)))
            }
            _ => None,
        }
    };
    resources
        .lines()
        .take(6)
        .enumerate()
        .filter_map(bar)
        .collect()
}

/// What a PCI function's memory BARs hold, which is not always where harts find them.
fn bus_addresses(folder: &Path) -> Result<Vec<u64>> {
    let mut header = [0; 64];
    fs::File::open(folder.join("config"))?.read_exact(&mut header)?;
    let word = |bar: usize| u64::from(u32::from_le_bytes(header.as_chunks().0[4 + bar]));
    let high = |bar| {
        if word(bar) & 6 == 4 {
            word(bar + 1) << 32
        } else {
            0
        }
    };
    Ok(bars(folder)
        .into_iter()
        .map(|(bar, _)| word(bar) & !0xf | high(bar))
        .collect())
}

/// Refuses a function that is not there, is a bridge, or has a BAR that may share its page.
fn check_function(address: &str) -> Result<PathBuf> {
    let folder = Path::new(PCI_DEVICES).join(address);
    if address.contains('/') || !folder.join("resource").exists() {
        return Err(Error::invalid("the root has no such PCI function").remedy(format!(
            "give a name in {PCI_DEVICES}, or a path in the device tree, such as /soc/rtc@101000"
        )));
    }
    if folder.join("pci_bus").exists() {
        return Err(Error::invalid("it is a bridge").remedy("give the function behind it"));
    }
    for (bar, range) in bars(&folder) {
        if range.end - range.start < PAGE {
            return Err(Error::invalid(format!(
                "its BAR {bar} is smaller than a 4 KiB page, which another device may share"
            ))
            .remedy("pick a device whose registers have pages of their own"));
        }
    }
    Ok(folder)
}

/// The name on the platform bus of the device that has this node.
fn bus_name(node: &Path) -> Result<String> {
    let node = node.canonicalize()?;
    for device in fs::read_dir("/sys/bus/platform/devices")? {
        let device = device?;
        if device
            .path()
            .join("of_node")
            .canonicalize()
            .is_ok_and(|its| its == node)
        {
            return Ok(device.file_name().to_string_lossy().into());
        }
    }
    Err(Error::invalid("the root has no platform device for it")
        .remedy("set its status to \"okay\""))
}

fn properties(node: &Path) -> Result<BTreeMap<String, Vec<u8>>> {
    let mut copied = BTreeMap::new();
    for entry in fs::read_dir(node)? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        let left = ["name", "reg", "status"].contains(&name.as_str())
            || NOT_COPIED.iter().any(|part| name.contains(part));
        if entry.file_type()?.is_file() && !left {
            copied.insert(name, fs::read(entry.path())?);
        }
    }
    Ok(copied)
}

/// A device of the root's that could be given to a guest.
pub(crate) struct Device {
    path: String,
    bus_name: String,
    may_do_dma: bool,
    /// Its node, or that of its PCI host bridge.
    node: PathBuf,
    clocks: Vec<u64>,
    bus_addresses: Vec<u64>,
    properties: BTreeMap<String, Vec<u8>>,
}

impl Device {
    /// Finds it by its path in the root's tree, or by its PCI address.
    pub fn find(board: &Board, path: &str) -> Result<Self> {
        let found = match path.starts_with('/') {
            true => Self::node(path),
            false => Self::function(path),
        };
        let mut found = found.context(|| format!("the device {path}"))?;
        let says = |node: &Path, name| node.join(name).exists();
        let nearest = found
            .buses()
            .find(|it| says(it, "dma-noncoherent") || says(it, "dma-coherent"));
        if nearest.is_some_and(|it| says(it, "dma-noncoherent")) {
            found
                .properties
                .insert("dma-noncoherent".into(), Vec::new());
        }
        if path.starts_with('/')
            && says(&found.node, "clocks")
            && board.has(khv_abi::FEATURE_LAYOUT)
        {
            let clocks = board.ask(Clocks {
                name: found.name(),
                ..Default::default()
            });
            let clocks = clocks.context(|| format!("the clocks of the device {path}"))?;
            found.clocks = clocks
                .rates
                .into_iter()
                .take(clocks.count as usize)
                .collect();
        }
        Ok(found)
    }

    fn name(&self) -> [u8; DEVICE_NAME_SIZE] {
        std::array::from_fn(|at| self.bus_name.as_bytes().get(at).copied().unwrap_or(0))
    }

    /// Its node, and then each above that.
    fn buses(&self) -> impl Iterator<Item = &Path> {
        std::iter::successors(Some(&*self.node), |it| parent(it))
    }

    /// Refuses memory that the device does not find at the addresses which its guest will give it.
    fn check_reach(&self, memory: Range<u64>) -> Result<()> {
        for bus in self.buses().filter(|_| self.may_do_dma) {
            let windows = windows(bus, "dma-ranges");
            let same = windows.iter().filter(|[own, outer, _]| own == outer);
            let same = Vec::from_iter(same.map(|&[base, _, size]| base..base.saturating_add(size)));
            if !windows.is_empty()
                && !same
                    .iter()
                    .any(|it| it.start <= memory.start && memory.end <= it.end)
            {
                let problem = format!(
                    "its bus has the guest's memory, {memory:#x?}, at other addresses or not at all"
                );
                return Err(Error::invalid(problem).remedy(match same.first() {
                    Some(first) => {
                        format!("give the guest memory in {first:#x?}, with --memory-base")
                    }
                    None => "pick a device on another bus".into(),
                }));
            }
        }
        Ok(())
    }

    /// What a guest would own, if the next of its sources were `source`, without asking the module.
    pub fn foresee(self, source: &mut u32) -> Owned {
        let (registers, interrupts) = match self.path.strip_prefix('/') {
            Some(path) => {
                let node = Path::new(ROOT_TREE).join(path);
                let has = |name| node.join(name).exists();
                (
                    registers(&node),
                    has("interrupts") || has("interrupts-extended"),
                )
            }
            None => {
                let folder = Path::new(PCI_DEVICES).join(&self.path);
                let irq = fs::read_to_string(folder.join("irq")).unwrap_or_default();
                (
                    bars(&folder).into_iter().map(|it| it.1).collect(),
                    irq.trim() != "0",
                )
            }
        };
        *source += u32::from(interrupts);
        Owned {
            path: self.path,
            registers,
            source: if interrupts { *source - 1 } else { 0 },
            properties: self.properties,
            clocks: self.clocks,
            bus_addresses: self.bus_addresses,
        }
    }

    fn node(path: &str) -> Result<Self> {
        let node = check_node(path)?;
        let harmless = |name: &String| WITHOUT_DMA.contains(&name.as_str());
        Ok(Self {
            path: path.into(),
            bus_name: bus_name(&node)?,
            may_do_dma: !strings(&node, "compatible").iter().any(harmless),
            properties: properties(&node)?,
            node,
            clocks: Vec::new(),
            bus_addresses: Vec::new(),
        })
    }

    /// It is compatible with `pciVENDOR,DEVICE`, as in Open Firmware's binding of PCI.
    fn function(address: &str) -> Result<Self> {
        let folder = check_function(address)?;
        let [vendor, device] = ["vendor", "device"].map(|name| {
            let id = fs::read_to_string(folder.join(name))?;
            Ok::<_, Error>(id.trim().trim_start_matches(['0', 'x']).to_owned())
        });
        let compatible = format!("pci{},{}\0", vendor?, device?);
        Ok(Self {
            path: address.into(),
            bus_name: address.into(),
            may_do_dma: true,
            node: (folder.canonicalize()?.ancestors())
                .find_map(|it| it.join("of_node").canonicalize().ok())
                .unwrap_or(ROOT_TREE.into()),
            clocks: Vec::new(),
            bus_addresses: bus_addresses(&folder)?,
            properties: [("compatible".into(), compatible.into_bytes())].into(),
        })
    }
}

impl Owned {
    /// Whether it is a PCI function that can go on a guest's bus.
    pub(crate) fn is_function(&self) -> bool {
        !self.bus_addresses.is_empty()
    }

    /// Its ID at the board's IOPMP, if that fences its DMA.
    pub(crate) fn requester(&self) -> Option<u32> {
        number(
            &Path::new(ROOT_TREE).join(self.path.strip_prefix('/')?),
            "khv,iopmp-rrid",
        )
    }

    /// The name of its node in the guest's tree.
    pub(crate) fn node_name(&self) -> String {
        let node = Some(Path::new(&self.path)).filter(|path| path.is_absolute());
        match (node.and_then(Path::file_name), self.registers.first()) {
            (Some(name), _) => name.to_string_lossy().into(),
            (None, first) => format!("device@{:x}", first.map_or(0, |it| it.start)),
        }
    }
}

impl Board {
    /// Takes a device from the root for a guest that is being created on this file.
    pub(crate) fn pass_through(
        &self,
        guest: u32,
        status: &Status,
        device: Device,
        trusted: bool,
        has_files: bool,
    ) -> Result<Owned> {
        let is_vm = status.cluster != 0;
        let request = AddDevice {
            guest,
            flags: (DEVICE_NEEDS_FENCE * u32::from(device.may_do_dma && (is_vm || !trusted)))
                | (DEVICE_MESSAGES_SUFFICE * u32::from(has_files)),
            name: device.name(),
            ..Default::default()
        };
        let unfenced = Refusal {
            reason: REFUSED_NO_FENCE,
            detail: NO_FENCE_FOUND,
        };
        let request = device
            .check_reach(status.memory_base..status.memory_base + status.memory_size)
            .and_then(|()| self.ask(request))
            .map_err(|error| match is_vm && error.refusal() == unfenced {
                true => error.remedy("give it to a --trusted bare-metal guest: it would take a VM guest's addresses for the firmware's and the root's"),
                false => error,
            })
            .context(|| format!("the device {}", device.path))?;
        let ranges = request.ranges.iter().filter(|range| range.size != 0);
        Ok(Owned {
            path: device.path,
            registers: ranges.map(|it| it.base..it.base + it.size).collect(),
            source: request.source as u32,
            properties: device.properties,
            clocks: device.clocks,
            bus_addresses: device.bus_addresses,
        })
    }
}
