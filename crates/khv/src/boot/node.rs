//! A device tree, and its two forms: the blob and the source.

use std::fmt::{self, Display, Write};

use khv_client::{Error, Result};
use vm_fdt::{FdtWriter, FdtWriterResult};

/// The specification and vm-fdt allow no longer name of a property.
const LONGEST_NAME: usize = 31;

/// A number in a property.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Cell {
    Number(u32),
    /// The phandle of a node that has a label.
    Link(u32),
}

#[derive(Clone, Debug)]
enum Value {
    Cells(Vec<Cell>),
    Bytes(Vec<u8>),
}

/// A node, with all that is below it.
#[derive(Clone, Debug, Default)]
pub struct Node {
    name: String,
    label: Option<(String, u32)>,
    properties: Vec<(String, Value)>,
    children: Vec<Node>,
}

impl Node {
    pub(crate) fn new(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            ..Self::default()
        }
    }

    /// A device whose registers or memory are the `size` bytes at `base`.
    pub(crate) fn at(name: &str, base: u64, size: u64) -> Self {
        Self::new(format!("{name}@{base:x}")).addresses("reg", [base, size])
    }

    pub(crate) fn labelled(mut self, label: impl Into<String>, phandle: u32) -> Self {
        self.label = Some((label.into(), phandle));
        self
    }

    pub(crate) fn cells(mut self, name: &str, cells: impl IntoIterator<Item = Cell>) -> Self {
        self.properties
            .push((name.into(), Value::Cells(cells.into_iter().collect())));
        self
    }

    pub(crate) fn bytes(mut self, name: &str, bytes: &[u8]) -> Self {
        self.properties
            .push((name.into(), Value::Bytes(bytes.into())));
        self
    }

    pub(crate) fn flag(self, name: &str) -> Self {
        self.bytes(name, &[])
    }

    pub(crate) fn number(self, name: &str, number: u32) -> Self {
        self.cells(name, [Cell::Number(number)])
    }

    /// Numbers of two cells each.
    pub(crate) fn addresses(self, name: &str, numbers: impl IntoIterator<Item = u64>) -> Self {
        let halves = numbers
            .into_iter()
            .flat_map(|it| [(it >> 32) as u32, it as u32]);
        self.cells(name, halves.map(Cell::Number))
    }

    /// A string, or several with a NUL between them.
    pub(crate) fn text(self, name: &str, text: &str) -> Self {
        self.bytes(name, &[text.as_bytes(), &[0]].concat())
    }

    /// Applies `add` for each of `items`, which may be an `Option`.
    pub(crate) fn each<T>(
        self,
        items: impl IntoIterator<Item = T>,
        add: impl FnMut(Self, T) -> Self,
    ) -> Self {
        items.into_iter().fold(self, add)
    }

    pub(crate) fn with(mut self, children: impl IntoIterator<Item = Node>) -> Self {
        self.children.extend(children);
        self
    }

    /// The blob. Only the last property of the last node may have a name that is too long.
    pub fn flatten(&self) -> Result<Vec<u8>> {
        let flat = || {
            let mut fdt = FdtWriter::new()?;
            self.write(&mut fdt, self.last_name())?;
            fdt.finish()
        };
        let blob = flat()
            .map_err(|error| Error::invalid(error).context("cannot write the device tree"))?;
        Ok(leave_room(complete_name(blob, self.last_name())))
    }

    fn write(&self, fdt: &mut FdtWriter, last: &str) -> FdtWriterResult<()> {
        let node = fdt.begin_node(&self.name)?;
        if let Some((_, phandle)) = self.label {
            fdt.property_phandle(phandle)?;
        }
        for (name, value) in &self.properties {
            let name = name
                .get(..LONGEST_NAME)
                .filter(|_| name == last)
                .unwrap_or(name);
            match value {
                Value::Bytes(bytes) => fdt.property(name, bytes)?,
                Value::Cells(cells) => {
                    let numbers = cells.iter().map(|(Cell::Number(it) | Cell::Link(it))| *it);
                    fdt.property_array_u32(name, &Vec::from_iter(numbers))?;
                }
            }
        }
        self.children
            .iter()
            .try_for_each(|child| child.write(fdt, last))?;
        fdt.end_node(node)
    }

    fn last_name(&self) -> &str {
        match (self.children.last(), self.properties.last()) {
            (Some(child), _) => child.last_name(),
            (None, property) => property.map_or("", |(name, _)| name),
        }
    }

    fn label_of(&self, wanted: u32) -> Option<&str> {
        match &self.label {
            Some((label, phandle)) if *phandle == wanted => Some(label),
            _ => self
                .children
                .iter()
                .find_map(|child| child.label_of(wanted)),
        }
    }

    fn print(&self, root: &Self, depth: usize, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let indent = "\t".repeat(depth);
        let label = self.label.as_ref().map(|(label, _)| format!("{label}: "));
        let name = if depth == 0 { "/" } else { &self.name };
        writeln!(f, "\n{indent}{}{name} {{", label.unwrap_or_default())?;
        for (name, value) in &self.properties {
            write!(f, "{indent}\t{name}")?;
            match value {
                Value::Bytes(bytes) => print_bytes(bytes, f)?,
                Value::Cells(cells) => {
                    let words = cells.iter().map(|cell| match *cell {
                        Cell::Number(number) => format!("{number:#x}"),
                        Cell::Link(phandle) => {
                            format!("&{}", root.label_of(phandle).unwrap_or_default())
                        }
                    });
                    write!(f, " = <{}>", Vec::from_iter(words).join(" "))?;
                }
            }
            f.write_str(";\n")?;
        }
        (self.children.iter()).try_for_each(|child| child.print(root, depth + 1, f))?;
        writeln!(f, "{indent}}};")
    }
}

/// The source, as dtc reads it.
impl Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("/dts-v1/;\n")?;
        self.print(self, 0, f)
    }
}

/// A blob does not say what its bytes are, so this picks the form that looks right. dtc reads each
/// back as the same bytes.
fn print_bytes(bytes: &[u8], f: &mut fmt::Formatter<'_>) -> fmt::Result {
    let (cells, rest) = bytes.as_chunks();
    match bytes {
        [] => Ok(()),
        [0] | [b' '..=b'~', .., 0] => {
            f.write_str(" = \"")?;
            bytes[..bytes.len() - 1]
                .iter()
                .try_for_each(|&byte| match byte {
                    0 => f.write_str("\", \""),
                    b' '..=b'~' if !b"\"\\".contains(&byte) => f.write_char(byte.into()),
                    _ => write!(f, "\\{byte:03o}"),
                })?;
            f.write_char('"')
        }
        _ if rest.is_empty() => {
            let words = cells
                .iter()
                .map(|&cell| format!("{:#x}", u32::from_be_bytes(cell)));
            write!(f, " = <{}>", Vec::from_iter(words).join(" "))
        }
        _ => write!(
            f,
            " = [{}]",
            Vec::from_iter(bytes.iter().map(|it| format!("{it:02x}"))).join(" ")
        ),
    }
}

/// Lengthens the name that was written last, and so ends the blob.
fn complete_name(mut blob: Vec<u8>, name: &str) -> Vec<u8> {
    const TOTAL_SIZE: usize = 1;
    const STRINGS_SIZE: usize = 8;

    let Some((start, rest)) = name.split_at_checked(LONGEST_NAME) else {
        return blob;
    };
    blob.pop();
    assert!(blob.ends_with(start.as_bytes()));
    blob.extend(rest.bytes().chain([0]));
    for field in [TOTAL_SIZE, STRINGS_SIZE] {
        let cell = &mut blob.as_chunks_mut().0[field];
        *cell = (u32::from_be_bytes(*cell) + rest.len() as u32).to_be_bytes();
    }
    blob
}

/// U-Boot adds to the tree where it lies, and overwrites its own data if there is no room.
fn leave_room(mut blob: Vec<u8>) -> Vec<u8> {
    let size = blob.len() + 4096;
    blob.resize(size, 0);
    blob[4..8].copy_from_slice(&(size as u32).to_be_bytes());
    blob
}
