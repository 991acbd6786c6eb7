//! `khv create`, and the options that it shares with `khv run`.

use std::path::PathBuf;

use khv::{Board, Boot, GuestRef, Name, Spec, harts};
use khv_units::parse_size;

use super::{DONE, Outcome, output};

#[derive(clap::Args)]
pub struct Create {
    /// The guest's number, or a name to go with the lowest free number [default: that number,
    /// which is then printed]
    guest: Option<GuestRef>,
    /// A RISC-V Image or ELF file, also compressed with gzip or zstd, or in an EFI zboot wrapper
    #[arg(long, value_name = "FILE")]
    kernel: PathBuf,
    #[command(flatten)]
    options: GuestOptions,
}

#[derive(clap::Args)]
pub struct GuestOptions {
    /// An initial RAM disk
    #[arg(long, value_name = "FILE")]
    initrd: Option<PathBuf>,
    /// Text for the kernel's command line; may be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    append: Vec<String>,
    /// The kernel is a raw binary: copy it to the start of memory, and enter it there
    #[arg(long)]
    flat: bool,
    /// A name, to use in place of the number
    #[arg(long)]
    name: Option<Name>,
    /// How many harts are always there for the guest [default: 1]
    #[arg(long, value_name = "COUNT")]
    harts: Option<u32>,
    /// Which harts those are, such as 2,3
    #[arg(long, value_name = "IDS", value_parser = harts::parse)]
    hart_ids: Option<u64>,
    /// Most harts that it may run at once, by taking spare ones [default: --harts]
    #[arg(long, value_name = "COUNT")]
    max_harts: Option<u32>,
    /// Its memory, a multiple of 2 MiB [default: 256M]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    memory: Option<u64>,
    /// The physical address at which its memory starts [default: anywhere in the pool]
    #[arg(long, value_name = "ADDRESS", value_parser = parse_size)]
    memory_base: Option<u64>,
    /// Make it a VM guest of this cluster, with scattered pages that it can share
    #[arg(long, value_name = "NAME")]
    cluster: Option<Name>,
    /// For a VM guest: the memory that is always there for it [default: --memory]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    min_memory: Option<u64>,
    /// Once started, the root can neither read it, stop it, nor reset the machine under it
    #[arg(long)]
    sealed: bool,
    /// For a sealed guest: how much at the end of its memory its daemons reach [default: 2M]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    shared_memory: Option<u64>,
    /// Give it a device of the root's, such as /soc/rtc@101000 or 0000:00:08.0; may be repeated
    #[arg(long, value_name = "NODE")]
    device: Vec<String>,
    /// Let it own devices whose DMA could reach all memory
    #[arg(long)]
    trusted: bool,
}

impl GuestOptions {
    /// Lays the options that were given over `spec`.
    pub fn apply(self, spec: &mut Spec) {
        spec.boot.initrd = self.initrd.or(spec.boot.initrd.take());
        spec.boot.flat |= self.flat;
        for text in self.append {
            spec.boot.append = format!("{} {text}", spec.boot.append).trim().into();
        }
        spec.name = self.name.or(spec.name.take());
        if let Some(harts) = self.harts.or(self.hart_ids.map(u64::count_ones)) {
            spec.harts = harts;
            spec.hart_ids = self.hart_ids.unwrap_or(0);
        }
        spec.max_harts = self.max_harts.or(spec.max_harts);
        spec.cluster = self.cluster.or(spec.cluster.take());
        spec.min_memory = self.min_memory.or(spec.min_memory);
        spec.sealed |= self.sealed;
        spec.shared_memory = self.shared_memory.or(spec.shared_memory);
        spec.devices.extend(self.device);
        spec.trusted |= self.trusted;
        spec.memory = self.memory.unwrap_or(spec.memory);
        spec.memory_base = self.memory_base.or(spec.memory_base);
    }
}

impl Create {
    pub fn run(self) -> Outcome {
        let mut spec = Spec::new(Boot::new(self.kernel));
        self.options.apply(&mut spec);
        match (&self.guest, &spec.name) {
            (Some(GuestRef::Name(name)), Some(other)) if name != other => {
                return Err(
                    khv::Error::new(format!("a guest cannot be both {name} and {other}"))
                        .remedy("give one name"),
                );
            }
            (Some(GuestRef::Name(name)), _) => spec.name = Some(name.clone()),
            (Some(GuestRef::Number(number)), _) => spec.number = Some(*number),
            (None, _) => {}
        }
        let guest = Board::open()?.create(&spec)?;
        match self.guest {
            Some(_) => DONE,
            None => output::print(format!("{}\n", guest.number())),
        }
    }
}
