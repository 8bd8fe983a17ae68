//! Among hundreds of members, merely reading each one's CPU time in every period would be most of what we cost. So the quiet
//! ones take turns.

use reopt_policy::Pid;

/// About so many have their turns in one period, but none waits for more than the second number of periods.
const PER_PERIOD: usize = 64;
const MOST_PERIODS: usize = 16;
/// A member that uses less of a CPU is quiet.
pub(super) const QUIET: f64 = 0.01;

#[derive(Clone, Copy)]
pub(super) struct Rota {
    period: usize,
    /// Each member has a turn in one of so many periods.
    stride: usize,
}

impl Rota {
    /// For the `period` with this number.
    pub fn new(period: usize, members: usize) -> Self {
        Self { period, stride: members.div_ceil(PER_PERIOD).clamp(1, MOST_PERIODS) }
    }

    pub fn has_turn(self, pid: Pid) -> bool {
        self.period.wrapping_add(pid as usize).is_multiple_of(self.stride)
    }

    pub fn leaves_some_out(self) -> bool {
        self.stride > 1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn few_members_have_every_turn_and_each_of_many_has_its_own() {
        for (members, periods) in [(0, 1), (64, 1), (640, 10), (100_000, MOST_PERIODS)] {
            let turns = |pid| (7..7 + periods).filter(|&period| Rota::new(period, members).has_turn(pid)).count();
            assert!((1..200).all(|pid| turns(pid) == 1), "{members}");
        }
    }
}
