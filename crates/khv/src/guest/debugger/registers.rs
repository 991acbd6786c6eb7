//! A hart's registers, as gdb is told of them.

use std::fmt::Write;
use std::mem::offset_of;
use std::sync::LazyLock;

use khv_abi::pages::{HartRecord, HeldHart};

/// One register.
pub struct Register {
    feature: &'static str,
    name: String,
    kind: &'static str,
    size: usize,
    /// Its word in a [`HeldHart`]. `x0` has none.
    pub offset: Option<usize>,
}

/// In the order of gdb's packets. The firmware takes back none of those after `fcsr`.
pub static REGISTERS: LazyLock<Vec<Register>> = LazyLock::new(|| {
    let (integers, floats) = (
        offset_of!(HartRecord, registers),
        offset_of!(HeldHart, floats),
    );
    let register = |feature, name: &str, kind, size, offset| Register {
        feature,
        name: name.into(),
        kind,
        size,
        offset,
    };
    let mut all = Vec::from_iter((0..32).map(|it| {
        let kind = match it {
            1 => "code_ptr",
            2..=4 | 8 => "data_ptr",
            _ => "int",
        };
        register(
            "cpu",
            &format!("x{it}"),
            kind,
            8,
            (it != 0).then_some(integers + 8 * it),
        )
    }));
    all.push(register("cpu", "pc", "code_ptr", 8, Some(integers)));
    all.extend((0..32).map(|it| {
        register(
            "fpu",
            &format!("f{it}"),
            "ieee_double",
            8,
            Some(floats + 8 * it),
        )
    }));
    all.push(register("fpu", "fcsr", "int", 4, Some(floats + 8 * 32)));
    let control = [
        ("sstatus", offset_of!(HeldHart, sstatus)),
        ("stvec", offset_of!(HartRecord, stvec)),
        ("sscratch", offset_of!(HeldHart, sscratch)),
        ("sepc", offset_of!(HartRecord, sepc)),
        ("scause", offset_of!(HartRecord, scause)),
        ("stval", offset_of!(HartRecord, stval)),
        ("satp", offset_of!(HartRecord, satp)),
    ];
    all.extend(control.map(|(name, offset)| register("csr", name, "int", 8, Some(offset))));
    all.push(register(
        "virtual",
        "priv",
        "int",
        8,
        Some(offset_of!(HeldHart, mode)),
    ));
    all
});

/// The index of `pc`.
pub const PC: usize = 32;
/// How many of [`REGISTERS`] can be written.
pub const WRITABLE: usize = 66;

/// A value for each of [`REGISTERS`].
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Values(pub Vec<u64>);

impl gdbstub::arch::Registers for Values {
    type ProgramCounter = u64;

    fn pc(&self) -> u64 {
        self.0[PC]
    }

    fn gdb_serialize(&self, write_byte: impl FnMut(Option<u8>)) {
        let bytes = (self.0.iter().zip(&*REGISTERS))
            .flat_map(|(value, it)| value.to_le_bytes().into_iter().take(it.size));
        bytes.map(Some).for_each(write_byte);
    }

    fn gdb_deserialize(&mut self, mut bytes: &[u8]) -> Result<(), ()> {
        let value = |register: &Register| {
            let own = bytes.split_off(..register.size).ok_or(())?;
            Ok(own
                .iter()
                .rfold(0, |value, &byte| value << 8 | u64::from(byte)))
        };
        self.0 = REGISTERS.iter().map(value).collect::<Result<_, ()>>()?;
        Ok(())
    }
}

/// A guest's harts.
pub enum Riscv {}

impl gdbstub::arch::Arch for Riscv {
    type Usize = u64;
    type Registers = Values;
    type BreakpointKind = usize;
    type RegId = ();

    fn target_description_xml() -> Option<&'static str> {
        static XML: LazyLock<String> = LazyLock::new(|| {
            let mut xml = String::from("<target><architecture>riscv:rv64</architecture>");
            for feature in REGISTERS.chunk_by(|a, b| a.feature == b.feature) {
                let _ = write!(
                    xml,
                    r#"<feature name="org.gnu.gdb.riscv.{}">"#,
                    feature[0].feature
                );
                for Register {
                    name, kind, size, ..
                } in feature
                {
                    let _ = write!(
                        xml,
                        r#"<reg name="{name}" bitsize="{}" type="{kind}"/>"#,
                        8 * size
                    );
                }
                xml += "</feature>";
            }
            xml + "</target>"
        });
        Some(&XML)
    }
}
