//! Where the stacks lie. From low to high, each hart has a guard, a stack and its home page.

use core::ops::Range;

use khv_abi::MAX_GUEST_HARTS;

use super::home::PAGE;

/// The stacks of a program, as the second argument of [`entry!`](crate::entry).
///
/// Sizes are in bytes, and are rounded up to 4 KiB. Interrupt handlers run on these stacks too.
#[derive(Clone, Copy, Debug)]
pub struct Stacks {
    /// The size of hart 0's stack.
    pub first: usize,
    /// The size of each other hart's. With 0, none can be started.
    pub others: usize,
    /// Whether an overflow is caught. It turns address translation on, with every address mapped to
    /// itself, and doubles the memory that the stacks take.
    pub guarded: bool,
}

impl Stacks {
    /// 128 KiB for hart 0 and 16 KiB for each other hart, guarded.
    pub const DEFAULT: Self = Self {
        first: 128 << 10,
        others: 16 << 10,
        guarded: true,
    };

    /// What `entry!` reserves for hart 0.
    #[doc(hidden)]
    pub const fn first_extent(self) -> usize {
        assert!(self.first >= 16 << 10, "hart 0 needs a stack of 16 KiB");
        self.extent(self.first)
    }

    /// Rust does not probe the stack on RISC-V, so a function with a large frame steps over a guard
    /// of one page. This one is as large as its stack, so no frame that could ever fit does.
    const fn guard(self, stack: usize) -> usize {
        if self.guarded { whole_pages(stack) } else { 0 }
    }

    const fn extent(self, stack: usize) -> usize {
        self.guard(stack) + whole_pages(stack) + PAGE
    }
}

pub const fn whole_pages(size: usize) -> usize {
    size.next_multiple_of(PAGE)
}

/// The stacks of a guest on this board.
#[derive(Clone, Copy)]
pub struct Layout {
    stacks: Stacks,
    /// Where hart 0's part ends, and the others' begin.
    base: usize,
    others: usize,
}

impl Layout {
    /// For a guest that can run this many harts at once. Hart 0 need not be among them.
    pub fn new(stacks: Stacks, base: usize, harts: usize) -> Self {
        let others = match stacks.others {
            0 => 0,
            _ => harts.min(MAX_GUEST_HARTS as usize - 1),
        };
        Self {
            stacks,
            base,
            others,
        }
    }

    pub fn end(self) -> usize {
        self.base + self.others * self.stacks.extent(self.stacks.others)
    }

    pub fn first_home(self) -> usize {
        self.base - PAGE
    }

    pub fn other_homes(self) -> impl Iterator<Item = usize> {
        let extent = self.stacks.extent(self.stacks.others);
        (1..=self.others).map(move |place| self.first_home() + place * extent)
    }

    pub fn guards(self) -> impl Iterator<Item = Range<usize>> {
        let below = move |home: usize, stack: usize| {
            let bottom = home - whole_pages(stack);
            bottom - self.stacks.guard(stack)..bottom
        };
        let others = self.other_homes();
        let others = others.map(move |home| below(home, self.stacks.others));
        others.chain([below(self.first_home(), self.stacks.first)])
    }
}
