//! Flattened Image Tree files: a device tree whose nodes hold images, and say which go together.

use std::collections::BTreeMap;
use std::ops::Range;

use khv_client::{Error, Result};

use super::linux::foreign;
use super::source::Source;
use super::wrapped::{Placement, Wrapped};

pub const MAGIC: &[u8] = b"\xd0\x0d\xfe\xed";

const BEGIN_NODE: u64 = 1;
const END_NODE: u64 = 2;
const PROPERTY: u64 = 3;
const NOP: u64 = 4;
const END: u64 = 9;
/// A file with the trees of a thousand boards has a third of this.
const MOST_TOKENS: usize = 100_000;
const LONGEST_NAME: u64 = 256;
/// Nothing below `/images/NAME` is of interest.
const DEPTH: usize = 3;

/// The kernel and the RAM disk of its default configuration. KHV makes a guest's tree itself.
pub fn open(file: &Source) -> Result<Wrapped> {
    let fit = Fit::read(file)?;
    let kernel = match fit.text("/configurations", "default") {
        Some(default) => fit
            .image_in(&default, "kernel")
            .or_else(|| fit.image_in(&default, "firmware")),
        None => fit.only_kernel(),
    };
    let Some(kernel) = kernel else {
        return Err(
            Error::invalid("it is a device tree, or a FIT image with no default kernel")
                .remedy("take a kernel out of a FIT image with U-Boot's `dumpimage`"),
        );
    };
    if fit.text(&kernel, "arch").is_some_and(|it| it != "riscv") {
        return Err(foreign("a FIT image for another processor"));
    }
    let load = fit.number(&kernel, "load");
    let initrd = fit
        .text("/configurations", "default")
        .and_then(|it| fit.image_in(&it, "ramdisk"));
    Ok(Wrapped {
        kernel: fit.data(&kernel)?,
        placement: Placement {
            load: load.unwrap_or(0),
            entry: fit.number(&kernel, "entry").or(load).unwrap_or(0),
            movable: load.is_none()
                || fit.text(&kernel, "type").as_deref() == Some("kernel_noload"),
        },
        initrd: initrd.map(|it| fit.data(&it)).transpose()?,
    })
}

struct Fit<'a> {
    file: &'a Source,
    /// Where each value is in the file, by its node's path and its name. Images stay unread.
    properties: BTreeMap<(String, String), Range<u64>>,
}

fn damaged() -> Error {
    Error::invalid("it is a damaged FIT image or device tree").remedy("build or copy it again")
}

/// The bytes before the first zero at `offset`.
fn name_at(file: &Source, offset: u64) -> Result<Vec<u8>> {
    let mut bytes = vec![0; file.len().saturating_sub(offset).min(LONGEST_NAME) as usize];
    file.read_at(&mut bytes, offset).map_err(|_| damaged())?;
    bytes.truncate(
        bytes
            .iter()
            .position(|&byte| byte == 0)
            .ok_or_else(damaged)?,
    );
    Ok(bytes)
}

impl<'a> Fit<'a> {
    /// The layout is that of the Devicetree Specification, chapter 5.
    fn read(file: &'a Source) -> Result<Self> {
        file.require(file.word(4)?)?;
        let (mut at, strings) = (file.word(8)?, file.word(12)?);
        let (mut path, mut properties) = (Vec::<String>::new(), BTreeMap::new());
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        for _ in 0..MOST_TOKENS {
            let token = file.word(at)?;
            at += 4;
            match token {
                BEGIN_NODE => {
                    let name = name_at(file, at)?;
                    at += name.len() as u64 + 1;
                    path.push(text(&name));
                }
                END_NODE => _ = path.pop().ok_or_else(damaged)?,
                PROPERTY => {
                    let value = at + 8..at + 8 + file.word(at)?;
                    let name = name_at(file, strings + file.word(at + 4)?)?;
                    at = value.end;
                    if path.len() <= DEPTH {
                        properties.insert((path.join("/"), text(&name)), value);
                    }
                }
                NOP => {}
                END => return Ok(Self { file, properties }),
                _ => return Err(damaged()),
            }
            at = at.next_multiple_of(4);
        }
        Err(Error::invalid(format!(
            "it is a FIT image of more than {MOST_TOKENS} parts"
        ))
        .remedy("take the kernel out with U-Boot's `dumpimage`"))
    }

    fn place(&self, node: &str, name: &str) -> Option<&Range<u64>> {
        self.properties.get(&(node.into(), name.into()))
    }

    /// A property's first string.
    fn text(&self, node: &str, name: &str) -> Option<String> {
        let bytes = name_at(self.file, self.place(node, name)?.start).ok()?;
        Some(String::from_utf8_lossy(&bytes).into_owned())
    }

    /// A property of one cell or two.
    fn number(&self, node: &str, name: &str) -> Option<u64> {
        let &Range { start, end } = self.place(node, name)?;
        let cell = |at| self.file.word(at).ok();
        match end - start {
            4 => cell(start),
            8 => Some(cell(start)? << 32 | cell(start + 4)?),
            _ => None,
        }
    }

    fn image_in(&self, configuration: &str, role: &str) -> Option<String> {
        Some(format!(
            "/images/{}",
            self.text(&format!("/configurations/{configuration}"), role)?
        ))
    }

    fn only_kernel(&self) -> Option<String> {
        let typed = self
            .properties
            .keys()
            .filter(|(node, name)| node.starts_with("/images/") && name == "type");
        let mut kernels = typed.filter(|(node, name)| {
            self.text(node, name)
                .is_some_and(|it| it.starts_with("kernel"))
        });
        kernels
            .next()
            .filter(|_| kernels.next().is_none())
            .map(|(node, _)| node.clone())
    }

    /// An image's bytes, which `mkimage -E` puts after the tree.
    fn data(&self, image: &str) -> Result<Source> {
        if let Some(inline) = self.place(image, "data") {
            return self.file.part(inline.start, inline.end - inline.start);
        }
        let tree_end = self.file.word(4)?.next_multiple_of(4);
        let relative = self
            .number(image, "data-offset")
            .map(|it| it.saturating_add(tree_end));
        let place = self
            .number(image, "data-position")
            .or(relative)
            .zip(self.number(image, "data-size"));
        let (start, len) = place.ok_or_else(damaged)?;
        self.file.part(start, len)
    }
}
