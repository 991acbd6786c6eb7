//! A guest's accesses to the configuration space of a function that it owns.

#![no_main]

use arbitrary::Arbitrary;
use khv_pci::mock::{Mock, no_changes};
use khv_transport::slot::Registers;

const CONFIG: u16 = 0xf00;

#[derive(Arbitrary, Debug)]
enum Step {
    Write(u8, u8, u32),
    WriteAnyhow(u16, u8, u32),
    Read(u16, u8),
    Reset,
    Succeed,
}

fn visible(config: &mut impl Registers) -> Vec<u32> {
    (0..64)
        .map(|word| config.read(CONFIG + 4 * word, 4))
        .collect()
}

libfuzzer_sys::fuzz_target!(|input: (Vec<Step>, Option<[u8; 192]>)| {
    let (function, changes) = (Mock::default(), no_changes());
    // A function's own list of capabilities can be anything too, and then nothing is asserted.
    let (steps, odd) = input;
    odd.iter()
        .for_each(|it| function.0.borrow_mut().0[64..].copy_from_slice(it));
    let mut config = function.shown(&changes);
    for step in steps {
        match step {
            Step::Write(offset, width, value) => {
                let width = 1 << (width % 3);
                config.write(CONFIG + u16::from(offset & !(width - 1)), width, value);
            }
            Step::WriteAnyhow(offset, width, value) => config.write(offset, width, value),
            Step::Read(offset, width) => _ = config.read(offset, width),
            Step::Reset => config.reset(),
            Step::Succeed => {
                let seen = visible(&mut config);
                config = function.shown(&changes);
                assert!(odd.is_some() || visible(&mut config) == seen);
            }
        }
        if odd.is_none() {
            function.assert_unharmed();
        }
    }
});
