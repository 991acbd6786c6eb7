//! How long a frame may wait for more receive buffers while others wait behind it.
//!
//! A driver does not say how many buffers it means to keep posted. One that has posted too few for
//! a frame may be slow, and then the frame should wait. Or it may have posted all that it ever
//! will, and then the frame would block the queue for ever. Only time tells the two apart.

use std::time::{Duration, Instant};

/// The wait for a frame that is longer than any which the driver has had room for.
const PATIENCE: Duration = Duration::from_secs(2);
/// The wait for any other frame, whose driver is most likely only slow.
const LONG_PATIENCE: Duration = Duration::from_secs(10);

/// What a receive queue has shown of its room. Lengths include the virtio header.
#[derive(Debug, Default)]
pub(crate) struct Shortage {
    /// The room that has been too little, and since when it has not changed.
    stall: Option<(usize, Instant)>,
    /// The room at which the driver last ran out of time.
    ceiling: Option<usize>,
    /// The longest frame that has fitted since then.
    fitted: usize,
}

impl Shortage {
    #[inline]
    pub fn delivered(&mut self, len: usize) {
        (self.stall, self.fitted) = (None, self.fitted.max(len));
    }

    /// Until when a frame of `len` bytes may wait for more than `room`, unless that has passed.
    pub fn deadline(&mut self, len: usize, room: usize, now: Instant) -> Option<Instant> {
        // A driver runs out of time only once, or each long frame would hold the others up anew.
        let shown = room.max(self.fitted);
        if self
            .ceiling
            .is_some_and(|most| (shown..len).contains(&most))
        {
            return None;
        }
        self.stall.take_if(|(before, _)| *before != room);
        let (_, since) = *self.stall.get_or_insert((room, now));
        let patience = match len <= self.fitted {
            true => LONG_PATIENCE,
            false => PATIENCE,
        };
        Some(since + patience).filter(|&deadline| deadline > now)
    }

    /// A frame has been dropped because the driver had only `room`.
    pub fn gave_up(&mut self, room: usize) {
        let ceiling = self.ceiling.filter(|&most| room.max(self.fitted) <= most);
        *self = Self {
            ceiling: ceiling.or(Some(room)),
            ..Self::default()
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_driver_that_adds_buffers_or_has_had_enough_before_gets_more_time() {
        let (mut shortage, start) = (Shortage::default(), Instant::now());
        let late = start + PATIENCE;
        assert_eq!(shortage.deadline(9000, 3000, start), Some(late));
        assert_eq!(shortage.deadline(9000, 3000, late), None);
        assert_eq!(shortage.deadline(9000, 4500, late), Some(late + PATIENCE));
        shortage.delivered(9000);
        let deadline = shortage.deadline(9000, 4500, late);
        assert_eq!(deadline, Some(late + LONG_PATIENCE));
    }

    #[test]
    fn a_driver_that_ran_out_of_time_is_not_waited_for_until_it_shows_more_room() {
        let (mut shortage, now) = (Shortage::default(), Instant::now());
        shortage.gave_up(6000);
        shortage.delivered(100);
        assert_eq!(shortage.deadline(9000, 4500, now), None);
        shortage.gave_up(4500);
        assert!(shortage.deadline(5000, 4500, now).is_some());
        assert!(shortage.deadline(9000, 7500, now).is_some());
        shortage.delivered(9000);
        assert!(shortage.deadline(9000, 4500, now).is_some());
    }
}
