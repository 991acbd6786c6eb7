//! The places in `start.rs` that Rust code enters.

unsafe extern "C" {
    fn _start();

    /// Returns at the guest's next trap. The floating-point and vector registers stay the guest's
    /// throughout: the hypervisor never uses them.
    pub fn switch_to_guest(registers: &mut [u64; 32]);
}

/// Where harts enter the image.
pub fn address() -> u64 {
    _start as *const () as u64
}
