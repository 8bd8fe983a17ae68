//! Finding a caller's registers from an unwind row and a copy of the stack.

use gimli::{Encoding, EvaluationResult, Expression, Format, LittleEndian, Location, Value};

use crate::frames::Slice;
use crate::{Cfa, RBP, RETURN_ADDRESS, RSP, Row, Rule};

const MAX_EXPRESSION_STEPS: u32 = 64;

/// The registers of one frame, by DWARF number, as far as they are known.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Registers([Option<u64>; 17]);

impl Registers {
    /// The instruction pointer comes last.
    pub fn new(values: [u64; 17]) -> Self {
        Self(values.map(Some))
    }

    pub fn get(&self, register: u16) -> Option<u64> {
        *self.0.get(usize::from(register))?
    }

    pub fn set(&mut self, register: u16, value: Option<u64>) {
        if let Some(slot) = self.0.get_mut(usize::from(register)) {
            *slot = value;
        }
    }

    /// The caller's registers, with the return address as its instruction pointer. `read` gives a word of the stack.
    pub fn caller(&self, row: &Row, read: &dyn Fn(u64) -> Option<u64>) -> Option<Self> {
        let cfa = match &row.cfa {
            Cfa::Register { register, offset } => self.get(*register)?.wrapping_add_signed((*offset).into()),
            Cfa::Expression(expression) => self.evaluate(expression, None, read)?,
        };
        let mut caller = self.clone();
        caller.set(RSP, Some(cfa));
        caller.set(RETURN_ADDRESS, None);
        for (register, rule) in &row.saved {
            let value = match rule {
                Rule::Undefined => None,
                Rule::Offset(offset) => {
                    let slot = cfa.wrapping_add_signed((*offset).into());
                    // An epilogue's rows still list what it has already popped.
                    if Some(slot) < self.get(RSP) { self.get(*register) } else { read(slot) }
                }
                Rule::ValOffset(offset) => Some(cfa.wrapping_add_signed((*offset).into())),
                Rule::Register(other) => self.get(*other),
                Rule::Expression(expression) => self.evaluate(expression, Some(cfa), read).and_then(read),
                Rule::ValExpression(expression) => self.evaluate(expression, Some(cfa), read),
            };
            caller.set(*register, value);
        }
        Some(caller)
    }

    /// The same for code without unwind data, which with luck keeps a frame pointer.
    pub fn caller_by_frame_pointer(&self, read: &dyn Fn(u64) -> Option<u64>) -> Option<Self> {
        let saved = vec![(RBP, Rule::Offset(-16)), (RETURN_ADDRESS, Rule::Offset(-8))];
        let row = Row { cfa: Cfa::Register { register: RBP, offset: 16 }, saved, args_size: 0 };
        self.caller(&row, read).filter(|_| self.get(RBP) >= self.get(RSP))
    }

    fn evaluate(&self, expression: &[u8], cfa: Option<u64>, read: &dyn Fn(u64) -> Option<u64>) -> Option<u64> {
        let encoding = Encoding { address_size: 8, format: Format::Dwarf32, version: 4 };
        let mut evaluation = Expression(Slice::new(expression, LittleEndian)).evaluation(encoding);
        evaluation.set_max_iterations(MAX_EXPRESSION_STEPS);
        if let Some(cfa) = cfa {
            evaluation.set_initial_value(cfa);
        }
        let mut state = evaluation.evaluate();
        loop {
            state = match state.ok()? {
                EvaluationResult::Complete => break,
                EvaluationResult::RequiresMemory { address, size: 8, .. } => {
                    evaluation.resume_with_memory(Value::Generic(read(address)?))
                }
                EvaluationResult::RequiresRegister { register, .. } => {
                    evaluation.resume_with_register(Value::Generic(self.get(register.0)?))
                }
                _ => return None,
            };
        }
        match evaluation.as_result().first()?.location {
            Location::Address { address } => Some(address),
            _ => None,
        }
    }
}
