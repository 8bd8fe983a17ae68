//! Proving that the original overwrites something on every path before it reads it.

use iced_x86::{Code, FlowControl, Instruction, Mnemonic};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::effects::{Places, Uses, uses};
use crate::original::{Original, does_nothing};

const MAX_STEPS: usize = 1 << 20;
const MAX_CALLS: usize = 1 << 10;

/// Places that must be dead at an address, with the return addresses that are known there, innermost last.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Question {
    at: u64,
    places: Places,
    returns: Vec<u64>,
}

#[derive(Default)]
pub(crate) struct Liveness {
    /// What has been proved dead whoever the caller is, by address.
    dead: FxHashMap<u64, Places>,
    /// What the current search assumes to be dead. If it finds no reader, all of that is true.
    assumed: FxHashSet<Question>,
    /// The current search has relied on a return address.
    has_returned: bool,
}

impl Liveness {
    /// Whether `places` are dead at `transfer`, a call or jump that is known to go to `target`.
    pub fn is_dead_through(
        &mut self,
        original: &mut Original,
        (transfer, target): (&Instruction, u64),
        places: Places,
        returns: &[u64],
    ) -> bool {
        let (Uses { reads, overwrites }, mut returns) = (uses(transfer), returns.to_vec());
        // A call to a linker stub comes with that stub's target.
        returns.extend((transfer.mnemonic() == Mnemonic::Call).then(|| transfer.next_ip()));
        reads & places == 0 && self.is_dead(original, target, places & !overwrites, &returns)
    }

    pub fn is_dead(&mut self, original: &mut Original, at: u64, places: Places, returns: &[u64]) -> bool {
        self.has_returned = false;
        let found = self.search(original, Question { at, places, returns: returns.to_vec() }).is_some();
        for Question { at, places, .. } in self.assumed.drain().filter(|_| found && !self.has_returned) {
            *self.dead.entry(at).or_default() |= places;
        }
        found
    }

    fn search(&mut self, original: &mut Original, mut now: Question) -> Option<()> {
        let mut others: Vec<Question> = Vec::new();
        for _ in 0..MAX_STEPS {
            if now.places == 0 {
                let Some(other) = others.pop() else { return Some(()) };
                now = Question { places: other.places & !self.dead.get(&other.at).copied().unwrap_or(0), ..other };
                now.places *= Places::from(now.places != 0 && self.assumed.insert(now.clone()));
                continue;
            }
            let instruction = original.instruction(now.at)?;
            let is_call = instruction.mnemonic() == Mnemonic::Call;
            now.at = instruction.next_ip();
            if does_nothing(&instruction) || (is_call && original.calls_trigger(&instruction)) {
                continue;
            }
            let Uses { reads, overwrites } = uses(&instruction);
            if reads & now.places != 0 {
                return None;
            }
            now.places &= !overwrites;
            let mut onward = match instruction.flow_control() {
                FlowControl::Next => continue,
                _ if now.places == 0 && is_call => continue,
                _ => now.clone(),
            };
            onward.at = match instruction.flow_control() {
                FlowControl::ConditionalBranch => {
                    others.push(now.clone());
                    instruction.near_branch_target()
                }
                _ if instruction.code() == Code::Retnq && original.is_at_entry_level(instruction.ip()) => {
                    self.has_returned = true;
                    onward.returns.pop()?
                }
                _ => {
                    onward.returns.extend(is_call.then_some(now.at));
                    original.fixed_target(&instruction).filter(|_| onward.returns.len() <= MAX_CALLS)?
                }
            };
            others.push(onward);
            now.places = 0;
        }
        None
    }
}
