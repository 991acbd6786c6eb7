//! The guest's log.

use core::fmt;

use crate::sbi;

/// What `khv logs` shows. It is a ring in the firmware, so writing never waits for the root.
#[derive(Clone, Copy, Debug)]
pub struct Log;

impl fmt::Write for Log {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        let mut rest = text.as_bytes();
        while !rest.is_empty() {
            // SAFETY: the firmware only reads these bytes.
            let call = unsafe { sbi::call(sbi::CONSOLE, 0, &[rest.len(), rest.as_ptr() as usize]) };
            rest = &rest[call.map_err(|_| fmt::Error)?..];
        }
        Ok(())
    }
}

/// Writes a line to the [`Log`].
#[macro_export]
macro_rules! println {
    ($($argument:tt)*) => {{
        use ::core::fmt::Write;
        let _ = ::core::writeln!($crate::Log, $($argument)*);
    }};
}
