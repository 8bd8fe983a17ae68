//! Symbolic values. Two that compare equal are the same number in every run.

use rustc_hash::FxHashMap;

/// A term plus a constant, modulo 2^64.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Value {
    term: u32,
    pub offset: u64,
}

/// The terms after zero that stand for the registers and the flags at the start of a walk.
const INITIAL: u32 = 17;
pub(crate) const PAGE: u64 = 4096;

impl Value {
    pub const fn constant(offset: u64) -> Self {
        Self { term: 0, offset }
    }

    /// What register `number` held at the start of the walk. Number 16 is the flags.
    pub const fn initial(number: usize) -> Self {
        Self { term: number as u32 + 1, offset: 0 }
    }

    pub fn plus(self, offset: i64) -> Self {
        Self { offset: self.offset.wrapping_add_signed(offset), ..self }
    }

    /// How far this is above `other`, if that is fixed.
    pub fn above(self, other: Self) -> Option<i64> {
        (self.term == other.term).then_some(self.offset.wrapping_sub(other.offset) as i64)
    }
}

/// Sizes are in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Term {
    /// Equal only to itself.
    Unknown,
    /// Likewise, but no more than this.
    AtMost(u64),
    /// What the instruction that began this epoch has left in a register, or with 16 in none.
    Result(u32, usize),
    /// The start of the page that holds this address.
    PageOf(Value),
    And(Value, Value),
    Sum(u32, u32),
    Times(u32, u64),
    ZeroExtended(Value, usize),
    SignExtended(Value, usize),
    /// Only of a word that the copy has stored for itself, so it belongs with the lower half.
    HighHalf(Value),
    /// The program's memory in this epoch.
    Load(Value, usize, u32),
    /// The base of `fs` or, if true, of `gs`.
    SegmentBase(bool),
    FlagsOfSum(Value, Value, usize),
    FlagsOfDifference(Value, Value, usize),
    /// Those of a logical instruction with this result.
    FlagsOfBits(Value, usize),
    /// `rax` after `lahf`: `ah` holds these flags, but for the overflow flag. With `true`, `al` holds that one. Its other
    /// bits are not known, so two such values need not be equal; only the copy ever has one.
    HoldsFlags(Value, bool),
    /// Flags whose overflow flag is that of these.
    OverflowOf(Value),
    /// This original address, or a way in that stands for it.
    CopyOf(Value),
    /// The landing for this original address.
    LandingOf(Value),
}

impl Term {
    fn is_unknown(self) -> bool {
        matches!(self, Self::Unknown | Self::AtMost(_))
    }
}

/// The terms whose values the branches on one path have fixed.
pub(crate) type Facts = Vec<(u32, u64)>;

#[derive(Default)]
pub(crate) struct Terms {
    list: Vec<Term>,
    numbers: FxHashMap<Term, u32>,
}

fn zero_extend(value: u64, size: usize) -> u64 {
    value & u64::MAX >> (64 - 8 * size)
}

fn sign_extend(value: u64, size: usize) -> u64 {
    ((value << (64 - 8 * size)) as i64 >> (64 - 8 * size)) as u64
}

impl Terms {
    pub fn clear(&mut self) {
        self.list.clear();
        self.numbers.clear();
    }

    fn get(&self, term: u32) -> Option<Term> {
        self.list.get(term.checked_sub(INITIAL + 1)? as usize).copied()
    }

    /// The term that is the whole of `value`.
    pub fn term(&self, value: Value) -> Option<Term> {
        self.get(value.term).filter(|_| value.offset == 0)
    }

    pub fn make(&mut self, term: Term) -> Value {
        let fresh = self.list.len() as u32 + INITIAL + 1;
        let number = if term.is_unknown() { fresh } else { *self.numbers.entry(term).or_insert(fresh) };
        if number == fresh {
            self.list.push(term);
        }
        Value { term: number, offset: 0 }
    }

    pub fn sum(&mut self, a: Value, b: Value) -> Value {
        let (low, high) = (a.term.min(b.term), a.term.max(b.term));
        let term = if low == 0 { high } else { self.make(Term::Sum(low, high)).term };
        Value { term, offset: a.offset.wrapping_add(b.offset) }
    }

    pub fn times(&mut self, value: Value, factor: u64) -> Value {
        let term =
            if value.term == 0 || factor == 1 { value.term } else { self.make(Term::Times(value.term, factor)).term };
        Value { term, offset: value.offset.wrapping_mul(factor) }
    }

    pub fn zero_extended(&mut self, value: Value, size: usize) -> Value {
        match self.term(value) {
            _ if size == 8 => value,
            _ if value.term == 0 => Value::constant(zero_extend(value.offset, size)),
            Some(Term::ZeroExtended(_, had) | Term::Load(_, had, _)) if had <= size => value,
            Some(Term::AtMost(most)) if most == zero_extend(most, size) => value,
            _ => match self.get(value.term) {
                Some(Term::ZeroExtended(whole, had)) if had >= size => {
                    self.zero_extended(whole.plus(value.offset as i64), size)
                }
                _ => self.make(Term::ZeroExtended(Value { offset: zero_extend(value.offset, size), ..value }, size)),
            },
        }
    }

    /// The flags of any subtraction or logical instruction whose result is zero.
    pub fn flags_of_zero(&mut self) -> Value {
        self.make(Term::FlagsOfDifference(Value::constant(0), Value::constant(0), 8))
    }

    pub fn flags_of_difference(&mut self, a: Value, b: Value, size: usize) -> Value {
        if a == b { self.flags_of_zero() } else { self.make(Term::FlagsOfDifference(a, b, size)) }
    }

    pub fn flags_of_test(&mut self, a: Value, b: Value, size: usize) -> Value {
        let result = if a == b { a } else { self.make(Term::And(a, b)) };
        self.make(Term::FlagsOfBits(result, size))
    }

    /// If `size` bytes at `address` lie within one page: an address in that page.
    pub fn page_around(&self, address: Value, size: usize) -> Option<Value> {
        let Term::Sum(a, b) = self.term(address)? else { return None };
        match (self.get(a)?, self.get(b)?) {
            (Term::PageOf(within), Term::AtMost(most)) | (Term::AtMost(most), Term::PageOf(within)) => {
                (most <= PAGE - size as u64).then_some(within)
            }
            _ => None,
        }
    }

    pub fn sign_extended(&mut self, value: Value, size: usize) -> Value {
        match value.term {
            0 => Value::constant(sign_extend(value.offset, size)),
            _ => self.make(Term::SignExtended(value, size)),
        }
    }

    pub fn evaluate(&self, facts: &Facts, value: Value) -> Option<u64> {
        if value.term == 0 || facts.is_empty() {
            return (value.term == 0).then_some(value.offset);
        }
        let of = |term| self.evaluate(facts, Value { term, offset: 0 });
        let term = match facts.iter().find(|(term, _)| *term == value.term) {
            Some(&(_, known)) => known,
            None => match self.get(value.term)? {
                Term::Sum(a, b) => of(a)?.wrapping_add(of(b)?),
                Term::Times(a, factor) => of(a)?.wrapping_mul(factor),
                Term::ZeroExtended(a, size) => zero_extend(self.evaluate(facts, a)?, size),
                Term::SignExtended(a, size) => sign_extend(self.evaluate(facts, a)?, size),
                _ => return None,
            },
        };
        Some(term.wrapping_add(value.offset))
    }

    /// The least and the most that the value can be.
    pub fn limits(&self, facts: &Facts, value: Value) -> Option<(u64, u64)> {
        match self.get(value.term) {
            Some(Term::AtMost(most)) => Some((value.offset, value.offset.checked_add(most)?)),
            _ => self.evaluate(facts, value).map(|known| (known, known)),
        }
    }

    pub fn same(&self, facts: &Facts, a: Value, b: Value) -> bool {
        if a == b {
            return true;
        }
        match (self.term(a), self.term(b)) {
            (Some(Term::FlagsOfSum(w, x, one)), Some(Term::FlagsOfSum(y, z, other)))
            | (Some(Term::FlagsOfDifference(w, x, one)), Some(Term::FlagsOfDifference(y, z, other))) => {
                one == other && self.same(facts, w, y) && self.same(facts, x, z)
            }
            _ => self.evaluate(facts, a).is_some_and(|a| Some(a) == self.evaluate(facts, b)),
        }
    }

    /// The value in terms of constants alone, if the facts allow.
    pub fn settled(&mut self, facts: &Facts, value: Value) -> Option<Value> {
        match self.term(value) {
            Some(Term::FlagsOfSum(a, b, size)) => {
                let (a, b) = (self.settled(facts, a)?, self.settled(facts, b)?);
                Some(self.make(Term::FlagsOfSum(a, b, size)))
            }
            _ => self.evaluate(facts, value).map(Value::constant),
        }
    }

    /// Whether knowing the value could say anything about the program.
    pub fn is_informative(&self, value: Value) -> bool {
        !self.get(value.term).is_some_and(Term::is_unknown)
    }

    /// Records that `value`, which cannot be evaluated yet, is `known`.
    pub fn assume(&self, facts: &mut Facts, value: Value, known: u64) {
        let rest = known.wrapping_sub(value.offset);
        let bare = |term| Value { term, offset: 0 };
        match self.get(value.term) {
            Some(Term::Times(term, u64::MAX)) => self.assume(facts, bare(term), rest.wrapping_neg()),
            Some(Term::HighHalf(whole)) => {
                let low = self.numbers.get(&Term::ZeroExtended(whole, 4));
                if let Some(low) = low.and_then(|&low| self.evaluate(facts, bare(low))) {
                    self.assume(facts, whole, rest << 32 | low);
                }
            }
            _ => facts.push((value.term, rest)),
        }
    }
}
