//! Giving a guest one of the SoC's own devices.

use std::collections::BTreeMap;
use std::fs;
use std::ops::Range;
use std::path::Path;

use khv_abi::ioctl::{self, AddDevice};
use serde::{Deserialize, Serialize};

use crate::cpu::{ROOT_TREE, number, strings};
use crate::{Board, Context, Error, Result};

const PAGE: u64 = 4096;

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
    "clock-names",
    "assigned-clock",
    "reset",
    "pinctrl",
    "power-domain",
    "dma",
    "gpios",
    "supply",
    "iommu",
    "phys",
];

/// A device that a guest owns, as its tree is to describe it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Owned {
    /// Its node's path in the root's tree.
    pub path: String,
    /// Its registers.
    pub registers: Vec<Range<u64>>,
    /// Its interrupt's source in the guest's PLIC, or 0.
    pub source: u32,
    /// The node's other properties.
    pub properties: BTreeMap<String, Vec<u8>>,
}

/// The pages that a node's registers lie in, in its parent's addresses.
fn pages(node: &Path) -> Vec<Range<u64>> {
    let cells = |name, default| number(&node.join(".."), name).unwrap_or(default) as usize;
    let (address, size) = (4 * cells("#address-cells", 2), 4 * cells("#size-cells", 1));
    let value = |bytes: &[u8]| {
        bytes
            .iter()
            .fold(0, |sum: u64, &byte| sum << 8 | u64::from(byte))
    };
    let reg = fs::read(node.join("reg")).unwrap_or_default();
    let entries = reg.chunks_exact((address + size).max(1));
    entries
        .map(|entry| (value(&entry[..address]), value(&entry[address..])))
        .map(|(base, size)| base / PAGE..base.saturating_add(size).div_ceil(PAGE))
        .collect()
}

/// Refuses a device that is not in `tree`, or that PMP could not fence in.
pub fn check(tree: &Path, path: &str, trusted: bool) -> Result<()> {
    let node = tree.join(path.trim_start_matches('/'));
    let own = pages(&node);
    if !path.starts_with('/') || path.contains("..") || own.is_empty() {
        return Err(
            Error::new("the root's device tree has no such node with registers").remedy(format!(
                "give a path under {ROOT_TREE}, such as /soc/rtc@101000"
            )),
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
            return Err(Error::new(format!(
                "it shares a 4 KiB page with {}, and PMP cannot tell them apart",
                name.display()
            ))
            .remedy("pick a device whose registers have pages of their own"));
        }
    }
    let harmless = |name: &String| WITHOUT_DMA.contains(&name.as_str());
    if !trusted && !strings(&node, "compatible").iter().any(harmless) {
        return Err(
            Error::new("it may be able to do DMA, which nothing here fences in")
                .remedy("give --trusted, or trusted = true, if the guest may reach all memory"),
        );
    }
    Ok(())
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
    Err(Error::new("the root has no platform device for it").remedy("set its status to \"okay\""))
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

impl Board {
    /// Takes a device from the root for a guest that is being created on this file.
    pub(crate) fn pass_through(&self, guest: u32, path: &str) -> Result<Owned> {
        let take = || {
            let node = Path::new(ROOT_TREE).join(path.trim_start_matches('/'));
            let mut request = AddDevice {
                guest,
                ..Default::default()
            };
            let name = bus_name(&node)?;
            request
                .name
                .iter_mut()
                .zip(name.bytes())
                .for_each(|(to, byte)| *to = byte);
            let outcome = ioctl::call(&self.file, &mut request);
            self.check(outcome, request.refusal)?;
            let ranges = request.ranges.iter().filter(|range| range.size != 0);
            Ok::<_, Error>(Owned {
                path: path.into(),
                registers: ranges.map(|it| it.base..it.base + it.size).collect(),
                source: request.source as u32,
                properties: properties(&node)?,
            })
        };
        take().context(|| format!("the device {path}"))
    }
}
