//! Each kind of kernel is loaded where it belongs, or refused by name.

mod common;

use std::fs;
use std::io::Write;
use std::process::Command;

use common::{MIB, Segment, efi_image, elf, image, put};
use khv::Boot;
use khv::boot::image::{Images, Loaded, TREE_SIZE};
use proptest::prelude::*;

const BASE: u64 = 0x1_8000_0000;
const SIZE: u64 = 4 * MIB;
/// What memory holds before loading.
const STALE: u8 = 0xee;

fn load_with(kernel: &[u8], change: impl FnOnce(&mut Boot)) -> khv::Result<(Loaded, Vec<u8>)> {
    let folder = tempfile::tempdir().unwrap();
    let [path, memory] = ["kernel", "memory"].map(|name| folder.path().join(name));
    fs::write(&path, kernel).unwrap();
    let mut boot = Boot::new(path);
    change(&mut boot);
    let images = Images::open(&boot, SIZE)?;
    fs::write(&memory, vec![STALE; SIZE as usize]).unwrap();
    let loaded = images.load(
        &fs::File::options()
            .read(true)
            .write(true)
            .open(&memory)
            .unwrap(),
        BASE,
    )?;
    Ok((loaded, fs::read(memory).unwrap()))
}

fn load(kernel: &[u8]) -> khv::Result<(Loaded, Vec<u8>)> {
    load_with(kernel, |_| {})
}

#[track_caller]
fn refused(kernel: &[u8], cause: &str) {
    let error = load(kernel).map(drop).unwrap_err().to_string();
    assert!(
        error.contains("/kernel") && error.contains(cause) && error.contains("\n  "),
        "{error}"
    );
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn zstd(bytes: &[u8]) -> Vec<u8> {
    ruzstd::encoding::compress_to_vec(bytes, ruzstd::encoding::CompressionLevel::Uncompressed)
}

fn zboot(payload: &[u8]) -> Vec<u8> {
    let mut bytes = vec![0; 512];
    put(&mut bytes, 0, b"MZ\0\0zimg\0\x02\0\0");
    put(&mut bytes, 12, &(payload.len() as u32).to_le_bytes());
    [&bytes, payload, b"the stub's code"].concat()
}

#[test]
fn an_image_is_loaded_at_a_two_mebibyte_boundary_however_it_is_wrapped() {
    for kernel in [image(70_000, MIB), efi_image(70_000, MIB)] {
        for file in [
            kernel.clone(),
            gzip(&kernel),
            zstd(&kernel),
            zboot(&gzip(&kernel)),
            zboot(&zstd(&kernel)),
        ] {
            let (loaded, memory) = load(&file).unwrap();
            assert_eq!(loaded.entry, BASE);
            assert!(memory.starts_with(&kernel) && memory[kernel.len()] == STALE);
        }
    }
}

/// What a script prints, in a folder where the file `k` has these bytes.
fn made_by(script: &str, kernel: &[u8]) -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("k"), kernel).unwrap();
    let output = Command::new("sh")
        .args(["-ec", script])
        .current_dir(&folder)
        .output()
        .unwrap();
    assert!(output.status.success(), "{script}: {output:?}");
    output.stdout
}

/// `k` in a uImage, or with `-f auto` in a FIT file.
fn mkimage(flags: &str, kernel: &[u8]) -> Vec<u8> {
    let script = format!(
        "printf 'a RAM disk' >r; mkimage -A riscv -O linux -T kernel -C none {flags} -d k out >&2; cat out"
    );
    made_by(&script, kernel)
}

#[test]
fn a_kernel_in_several_frames_is_loaded_whole_whatever_follows_them() {
    let kernel = image(70_000, MIB);
    let (first, rest) = kernel.split_at(30);
    for file in [
        made_by("pzstd -q -c k", &kernel),
        [gzip(first), gzip(b""), gzip(rest)].concat(),
        [zstd(first), zstd(rest), vec![0; 512]].concat(),
        [gzip(&kernel), b"~Module signature appended~\n".into()].concat(),
    ] {
        let memory = load(&file).unwrap().1;
        assert!(memory.starts_with(&kernel) && memory[kernel.len()] == STALE);
    }
    refused(&[&zstd(first), &zstd(rest)[..900]].concat(), "cut short");
}

#[test]
fn a_kernel_in_one_of_u_boots_files_is_loaded_as_if_it_were_loose() {
    let kernel = image(70_000, MIB);
    for (flags, payload) in [
        ("-a 0x40200000", kernel.clone()),
        ("-C gzip", gzip(&kernel)),
        ("-f auto -a 0x40200000", kernel.clone()),
        ("-f auto -C zstd", zstd(&kernel)),
        ("-f auto -E", kernel.clone()),
        ("-f auto -E -p 0x1000", kernel.clone()),
    ] {
        let (loaded, memory) = load(&mkimage(flags, &payload)).expect(flags);
        assert_eq!((loaded.entry, loaded.initrd), (BASE, None));
        assert!(
            memory.starts_with(&kernel) && memory[kernel.len()] == STALE,
            "{flags}"
        );
    }
}

#[test]
fn a_fit_files_ram_disk_is_the_initrd_unless_another_is_given() {
    let fit = mkimage("-f auto -i r", &image(4096, 4096));
    let other = tempfile::NamedTempFile::new().unwrap();
    fs::write(&other, mkimage("-T ramdisk", b"a uInitrd")).unwrap();
    for (given, expected) in [
        (None, "a RAM disk"),
        (Some(other.path().into()), "a uInitrd"),
    ] {
        let (loaded, memory) = load_with(&fit, |boot| boot.initrd = given).unwrap();
        let place = loaded.initrd.unwrap();
        assert_eq!(
            &memory[(place.start - BASE) as usize..(place.end - BASE) as usize],
            expected.as_bytes()
        );
    }
}

#[test]
fn a_raw_binary_goes_where_its_wrapper_says() {
    let code = b"some code, with no header";
    let (loaded, memory) = load(&mkimage("-T kernel_noload -a 0 -e 4", code)).unwrap();
    assert!(loaded.entry == BASE + 4 && memory.starts_with(code));

    let source = r#"echo '/dts-v1/; / { images { rtos { type = "kernel"; arch = "riscv"; data = /incbin/("k");
                    load = <1 0x80201000>; entry = <1 0x80201008>; }; }; };' >its; dtc its"#;
    let (loaded, memory) = load(&made_by(source, code)).unwrap();
    assert!(loaded.entry == BASE + 0x20_1008 && memory[0x20_1000..].starts_with(code));

    refused(&mkimage("-a 0x80200000", code), "linked for 0x80200000");
    refused(&mkimage("-a 0x80200000 -e 0x80300000", code), "entry point");
}

#[test]
fn one_of_u_boots_files_that_is_damaged_or_holds_no_kernel_for_us_is_refused() {
    let kernel = image(4096, 4096);
    for (flags, cause) in [
        ("-A arm", "another processor"),
        ("-f auto -A arm64", "another processor"),
        ("-T ramdisk", "give it as the initrd"),
        ("-T script", "type 6"),
    ] {
        refused(&mkimage(flags, &kernel), cause);
    }
    refused(
        &made_by("echo '/dts-v1/; / { model = \"x\"; };' | dtc -O dtb", b""),
        "a device tree",
    );
    for flags in ["", "-f auto", "-f auto -E"] {
        let file = mkimage(flags, &kernel);
        refused(&file[..3000], "cut short");
    }
    for at in [20, 2000] {
        let mut file = mkimage("", &kernel);
        file[at] ^= 1;
        refused(&file, "checksum");
    }
}

#[test]
fn an_image_needs_the_room_that_its_header_says_not_its_length() {
    refused(
        &image(4096, 30 * MIB),
        "takes 30 MiB, but the guest has only 4 MiB",
    );
    refused(&image(4096, u64::MAX), "the guest has only 4 MiB");
    refused(
        &gzip(&image(5 << 20, 0)),
        "unpacks to more than the guest's 4 MiB",
    );
}

#[test]
fn the_initrd_lies_between_the_kernel_and_the_tree_or_is_refused() {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(&[7; 5000]).unwrap();
    let with_initrd = || {
        load_with(&image(4096, MIB), |boot| {
            boot.initrd = Some(file.path().into())
        })
    };
    let (loaded, memory) = with_initrd().unwrap();
    let start = SIZE - TREE_SIZE - 8192;
    assert_eq!(loaded.initrd, Some(BASE + start..BASE + start + 5000));
    assert_eq!(memory[start as usize..][..5000], [7; 5000]);

    file.as_file().set_len(2 * MIB).unwrap();
    let error = with_initrd().map(drop).unwrap_err().to_string();
    assert!(
        error.contains("and the initrd 2 MiB") && error.contains("needs 6 MiB"),
        "{error}"
    );
}

#[test]
fn a_file_that_is_cut_short_is_refused() {
    let kernel = efi_image(70_000, MIB);
    let program = elf(3, 0, &[Segment(0, 0, &[1; 900], 900)]);
    for whole in [
        &kernel,
        &gzip(&kernel),
        &zstd(&kernel),
        &zboot(&gzip(&kernel)),
        &program,
    ] {
        refused(&whole[..whole.len() - 100], "cut short");
        refused(&whole[..20], "cut short");
    }
    refused(&[], "empty");
}

#[test]
fn what_is_not_a_riscv64_kernel_is_refused_by_name() {
    let marked = |offset, magic: &[u8]| {
        let mut bytes = vec![0; 4096];
        put(&mut bytes, offset, magic);
        bytes
    };
    let patched = |mut bytes: Vec<u8>, offset, data: &[u8]| {
        put(&mut bytes, offset, data);
        bytes
    };
    let program = elf(2, BASE, &[Segment(BASE, BASE, b"code", 4)]);
    refused(&marked(0x202, b"HdrS"), "a kernel for x86");
    refused(&gzip(&marked(56, b"ARM\x64")), "a kernel for arm64");
    refused(&gzip(&marked(0, b"\x27\x05\x19\x56")), "compressed uImage");
    refused(&marked(0, b"\xd0\x0d\xfe\xed"), "damaged FIT image");
    refused(&marked(0, b"\xfd7zXZ\0"), "compressed with xz");
    refused(
        &zboot(b"\x02\x21\x4c\x18"),
        "zboot image compressed with lz4",
    );
    refused(&gzip(&marked(0, b"070701")), "give it as the initrd");
    refused(
        &patched(efi_image(4096, MIB), 48, &[0; 12]),
        "an EFI application",
    );
    refused(&patched(efi_image(4096, MIB), 68, &[0x32]), "32-bit RISC-V");
    refused(&patched(program.clone(), 18, &[62]), "an ELF file for x86");
    refused(&patched(program.clone(), 4, &[1]), "32-bit RISC-V");
    refused(&patched(program.clone(), 64, &[3]), "dynamically linked");
    refused(&patched(program, 24, &[0x40]), "entry point");
    refused(&marked(0, b"\x6f\0\0\0"), "--flat");
}

#[test]
fn a_packed_file_is_judged_by_its_header_before_the_rest_is_unpacked() {
    // Reading on would find the damage, or the size, and blame that.
    let mut packed = gzip(&vec![0; 2 * SIZE as usize]);
    packed.truncate(packed.len() - 100);
    refused(&packed, "--flat");
}

#[test]
fn a_flat_binary_is_loaded_as_it_is_even_if_it_looks_compressed() {
    let (loaded, memory) = load_with(b"\x1f\x8b code", |boot| boot.flat = true).unwrap();
    assert_eq!((loaded.entry, &memory[..7]), (BASE, &b"\x1f\x8b code"[..]));
}

#[test]
fn a_position_independent_elf_file_is_loaded_at_the_base_with_its_bss_cleared() {
    let program = elf(
        3,
        2,
        &[
            Segment(0, 0, b"text", 4),
            Segment(0x1010, 0x1010, b"data", 8),
        ],
    );
    let (loaded, memory) = load(&program).unwrap();
    assert_eq!((loaded.entry, &memory[..4]), (BASE + 2, &b"text"[..]));
    assert_eq!(memory[0x1010..0x1019], *b"data\0\0\0\0\xee");
}

#[test]
fn its_pointers_are_relocated_and_an_entry_that_points_outside_it_is_passed_over() {
    let words = |words: &[u64]| Vec::from_iter(words.iter().flat_map(|it| it.to_le_bytes()));
    let table = words(&[7, 48, 8, 72, 0, 0]);
    let entries = words(&[120, 3, 0x42, 2 * MIB, 3, 1, u64::MAX - 3, 3, 1]);
    let data = [table, entries, words(&[0])].concat();
    let mut program = elf(
        3,
        0,
        &[Segment(0, 0, &data, 128), Segment(0, 0, &data[..48], 48)],
    );
    // The second header becomes PT_DYNAMIC.
    put(&mut program, 64 + 56, &[2]);
    let (_, memory) = load(&program).unwrap();
    assert_eq!(memory[120..128], (BASE + 0x42).to_le_bytes());
    assert!(memory[128..].iter().all(|&it| it == STALE));
}

#[test]
fn a_fixed_elf_file_is_loaded_at_its_physical_addresses_or_refused() {
    const VIRTUAL: u64 = 0xffff_ffc0_0000_0000;
    let at = |physical| elf(2, VIRTUAL + 2, &[Segment(VIRTUAL, physical, b"text", 4)]);
    let (loaded, memory) = load(&at(BASE + 2 * MIB + 16)).unwrap();
    assert_eq!(loaded.entry, BASE + 2 * MIB + 18);
    assert_eq!(memory[(2 << 20) + 16..][..4], *b"text");
    refused(&at(0x8020_0000), "linked for 0x80200000");
}

#[test]
fn vmlinux_is_loaded_like_the_image_in_it() {
    const VIRTUAL: u64 = 0xffff_ffff_8000_0000;
    let kernel = image(4096, 8192);
    let (loaded, memory) = load(&elf(2, VIRTUAL, &[Segment(VIRTUAL, 0, &kernel, 8192)])).unwrap();
    assert!(loaded.entry == BASE && memory.starts_with(&kernel));
    // The tree would lie in the rest of its last huge page, which Linux keeps.
    let large = elf(2, VIRTUAL, &[Segment(VIRTUAL, 0, &kernel, 3 * MIB)]);
    refused(&large, "needs 6 MiB");
}

#[test]
fn a_fifo_or_a_folder_is_refused_without_waiting() {
    let folder = tempfile::tempdir().unwrap();
    let fifo = folder.path().join("fifo");
    nix::unistd::mkfifo(&fifo, nix::sys::stat::Mode::S_IRWXU).unwrap();
    for path in [&fifo, folder.path()] {
        let error = Images::open(&Boot::new(path), SIZE).map(drop).unwrap_err();
        assert!(error.to_string().contains("not a regular file"), "{error}");
    }
}

proptest! {
    #![proptest_config(common::seeded())]

    #[test]
    fn a_damaged_header_is_refused_or_loaded_inside_memory(
        kind in 0..3usize,
        damage in prop::collection::vec((0..176usize, prop_oneof![Just(0xff), any::<u8>()], 1..9usize), 1..5),
    ) {
        let program = elf(3, 0, &[Segment(0, 0, &[1; 64], 64), Segment(4096, 4096, &[2; 64], 999)]);
        let mut file = [efi_image(1024, MIB), program, zboot(&gzip(&image(1024, MIB)))][kind].clone();
        for (offset, byte, count) in damage {
            file[offset..offset + count].fill(byte);
        }
        if let Ok((loaded, memory)) = load(&file) {
            prop_assert!((BASE..BASE + SIZE).contains(&loaded.entry));
            prop_assert!(memory.ends_with(&[STALE; TREE_SIZE as usize]));
        }
    }
}
