//! Finding the unwinder in a file, stripped or not, and the calls by which it reaches what must know of the cache.
//!
//! An unwinder finds a module's tables by the program header `PT_GNU_EH_FRAME`, so that number is in its code or in its C
//! library's. The rest follows from how the functions near it are called.

use iced_x86::{Code, Decoder, DecoderOptions, Instruction, Register};
use reopt_image::{Image, Svma};
use serde::{Deserialize, Serialize};

use crate::values::{self, Value};

const PT_GNU_EH_FRAME: u32 = 0x6474_e550;
/// In the structure that `_dl_find_object` fills.
const EH_FRAME_FIELD: i64 = 32;
const END_OF_STACK: u64 = 5;
/// The functions of one library are linked within this distance of each other.
const LIBRARY_SPAN: u64 = 128 << 10;
const LONGEST_FUNCTION: u64 = 16 << 10;
const CHUNK_BYTES: u64 = 1 << 20;
/// These bound the time that a huge or malformed file takes.
const MOST_CHUNKS: usize = 1024;
const MOST_FINDS: usize = 4096;

/// A function whose answers must allow for the cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Service {
    ListObjects,
    FindObject,
    /// It shows each frame to a callback.
    WalkFrames,
    /// It fills an array with return addresses.
    Backtrace,
}

impl Service {
    pub const NAMES: [(Self, &str); 5] = [
        (Self::ListObjects, LIST),
        (Self::FindObject, FIND),
        (Self::WalkFrames, WALK),
        (Self::Backtrace, "backtrace"),
        (Self::Backtrace, "unw_backtrace"),
    ];

    /// Without these, unwinding fails. Without the others, backtraces only show other addresses.
    pub fn is_lookup(self) -> bool {
        matches!(self, Self::ListObjects | Self::FindObject)
    }
}

pub const LIST: &str = "dl_iterate_phdr";
pub const FIND: &str = "_dl_find_object";
const WALK: &str = "_Unwind_Backtrace";

/// A call to a service in the same file, or a `lea` of its address. Its last four bytes are the displacement.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Reference {
    pub end: Svma,
    pub to: Svma,
    pub service: Service,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Unwinder {
    /// The file has code that looks for unwind tables.
    pub is_present: bool,
    /// It has, and how it finds them is not known.
    pub is_opaque: bool,
    /// Its `dl_iterate_phdr` is in the same file, but not called directly.
    pub calls_through_pointer: bool,
    /// The services that are linked into it.
    pub services: Vec<(Service, Svma)>,
    pub references: Vec<Reference>,
}

/// glibc's, or musl, which may have no soname.
pub fn is_c_library(image: &Image) -> bool {
    image.soname.as_deref() == Some("libc.so.6") || image.exports("__dls3").next().is_some()
}

impl Unwinder {
    pub fn of(image: &Image) -> Self {
        // glibc's own libraries load libgcc when they need it.
        let borrows = |name: &str| {
            name.starts_with("_Unwind_")
                || name.contains("personality")
                || name.starts_with("__libc_dlopen")
                || name.starts_with("__libc_unwind")
        };
        let has_own = !image.all_imports().any(borrows);
        let must_have_one = has_own && image.section(".gcc_except_table").is_some();
        let imports = image.imports(LIST) || image.imports(FIND);
        let calls_directly = (image.needed.is_empty() && image.soname.is_none()) || image.symbol_named(LIST).is_some();
        if is_c_library(image) || !(imports || calls_directly || must_have_one) {
            return Self::default();
        }
        let text = Text(image);
        let mut marked: Vec<u64> = text.marked_functions();
        let mut found = Self { is_present: !marked.is_empty() || image.imports(FIND), ..Self::default() };
        if calls_directly || has_own {
            found.find_lookups(&text, &marked);
        }
        found.is_opaque |= must_have_one && !imports && found.references.is_empty();
        let is_library = image.soname.is_some() && image.exports(WALK).next().is_some();
        if has_own && found.is_present && !is_library {
            marked.extend(found.references.iter().map(|reference| reference.end.0));
            marked.extend(text.references(&text.stubs_for(FIND)).iter().map(Instruction::ip));
            found.add(&text, &text.frame_walkers(&marked), Service::WalkFrames);
            let named = image.symbol_named("unw_backtrace").map(|symbol| symbol.start.0);
            found.add(&text, named.as_slice(), Service::Backtrace);
        }
        found.references.sort_unstable();
        found.references.dedup();
        found.services.extend(found.references.iter().map(|reference| (reference.service, reference.to)));
        found.services.sort_unstable();
        found.services.dedup();
        found
    }

    fn add(&mut self, text: &Text, functions: &[u64], service: Service) {
        self.services.extend(functions.iter().map(|&start| (service, Svma(start))));
        let references = text.references(functions).into_iter();
        self.references.extend(references.filter_map(|instruction| reference(&instruction, service)));
    }

    fn find_lookups(&mut self, text: &Text, marked: &[u64]) {
        // The number may be in a helper of the callback, or of `_dl_find_object`.
        let mut candidates = marked.to_vec();
        candidates.extend(text.functions_of(
            text.references(marked).iter().filter(|it| it.is_call_near() || it.is_jmp_near() || it.is_jcc_near()),
        ));

        for user in text.functions_of(text.references(&candidates).iter()) {
            let mut asked: Vec<(Value, Instruction)> = Vec::new();
            text.any(user, |instruction, values| {
                let (first, second) = (values.of(Register::RDI), values.of(Register::RSI));
                let answers = asked.iter().filter(|(field, _)| *field == values.accessed(instruction));
                self.references.extend(answers.filter_map(|(_, call)| reference(call, Service::FindObject)));
                match (first, second) {
                    _ if !instruction.is_call_near() && !instruction.is_call_near_indirect() => {}
                    (Value::Constant(callback), Value::Stack(_)) if candidates.contains(&callback) => {
                        let direct =
                            reference(instruction, Service::ListObjects).filter(|it| text.lists_objects(it.to));
                        self.calls_through_pointer |= direct.is_none();
                        self.references.extend(direct);
                    }
                    (_, Value::Stack(result))
                        if text.0.needed.is_empty() && candidates.contains(&instruction.near_branch_target()) =>
                    {
                        asked.push((Value::Stack(result.wrapping_add(EH_FRAME_FIELD)), *instruction));
                    }
                    _ => {}
                }
                false
            });
        }
        if self.calls_through_pointer && !text.0.imports(LIST) {
            let named = text.0.symbol_named(LIST).map(|symbol| symbol.start.0);
            let takes_address = text.references(named.as_slice()).iter().any(|it| it.code() == Code::Lea_r64_m);
            self.is_opaque = !takes_address && text.0.slots_for(LIST).next().is_none();
            self.add(text, named.as_slice(), Service::ListObjects);
        }
    }
}

fn reference(instruction: &Instruction, service: Service) -> Option<Reference> {
    let to = match instruction.code() {
        Code::Call_rel32_64 => instruction.near_branch_target(),
        Code::Lea_r64_m if instruction.is_ip_rel_memory_operand() => instruction.ip_rel_memory_address(),
        _ => return None,
    };
    Some(Reference { end: Svma(instruction.next_ip()), to: Svma(to), service })
}

/// A file's code, at the addresses that it states. A function is known by its start.
struct Text<'a>(&'a Image);

impl Text<'_> {
    /// The functions that hold four bytes for which `is_wanted` answers, given the address after them.
    fn search(&self, is_wanted: impl Fn(u64, u32) -> bool) -> Vec<u64> {
        let segments = self.0.segments.iter().filter(|segment| segment.executable);
        let starts =
            segments.flat_map(|it| (it.start.0..it.start.0.saturating_add(it.file_size)).step_by(CHUNK_BYTES as usize));
        let mut found = Vec::new();
        for start in starts.take(MOST_CHUNKS) {
            let bytes = self.0.read(Svma(start), CHUNK_BYTES + 3).unwrap_or_default();
            for (offset, word) in bytes.array_windows().enumerate() {
                let at = start.wrapping_add(offset as u64);
                if is_wanted(at.wrapping_add(4), u32::from_le_bytes(*word)) && found.len() < MOST_FINDS {
                    found.extend(self.0.function_at(Svma(at)).map(|function| function.start.0));
                }
            }
        }
        found.dedup();
        found
    }

    /// A `switch` may subtract the number, or compare with its neighbour.
    fn marked_functions(&self) -> Vec<u64> {
        self.search(|_, word| word.wrapping_sub(PT_GNU_EH_FRAME - 1) < 2 || word == PT_GNU_EH_FRAME.wrapping_neg())
    }

    fn code(&self, function: u64) -> Vec<u8> {
        // musl's functions have no unwind entries, and its `dl_iterate_phdr` is short.
        let len = self.0.function_at(Svma(function)).map_or(1024, |range| range.end.0.saturating_sub(function));
        self.0.read(Svma(function), len.min(64 * LONGEST_FUNCTION)).unwrap_or_default()
    }

    fn any(&self, function: u64, found: impl FnMut(&Instruction, &values::Values) -> bool) -> bool {
        values::any(&self.code(function), function, function, found)
    }

    /// The instructions that call, jump to or take the address of one of `targets`.
    fn references(&self, targets: &[u64]) -> Vec<Instruction> {
        let (Some(&low), Some(&high)) = (targets.iter().min(), targets.iter().max()) else { return Vec::new() };
        let is_target = |at: u64| (low..=high).contains(&at) && targets.contains(&at);
        let users =
            self.search(|end, word| is_target(end.wrapping_add_signed((word as i32).into())) || is_target(word.into()));
        let refers = |it: &Instruction| {
            let operand = it.is_ip_rel_memory_operand().then(|| it.ip_rel_memory_address());
            [Some(it.near_branch_target()), operand, it.try_immediate(1).ok()].into_iter().flatten().any(is_target)
        };
        let in_function = |start: u64| -> Vec<Instruction> {
            Decoder::with_ip(64, &self.code(start), start, DecoderOptions::NONE).into_iter().filter(refers).collect()
        };
        users.into_iter().flat_map(in_function).collect()
    }

    fn functions_of<'a>(&self, instructions: impl Iterator<Item = &'a Instruction>) -> Vec<u64> {
        let mut starts: Vec<u64> =
            instructions.filter_map(|it| Some(self.0.function_at(Svma(it.ip()))?.start.0)).collect();
        starts.dedup();
        starts
    }

    /// By its name, or because it tells a callback the size of an object's description.
    fn lists_objects(&self, start: Svma) -> bool {
        self.0.symbol_named(LIST).is_some_and(|symbol| symbol.start == start)
            || self.any(start.0, |instruction, values| {
                instruction.is_call_near_indirect() && matches!(values.of(Register::RSI), Value::Constant(32..=128))
            })
    }

    /// The slots for an imported function, and the linker's stubs that jump through them.
    fn stubs_for(&self, name: &str) -> Vec<u64> {
        let mut found: Vec<u64> = self.0.slots_for(name).map(|slot| slot.0).collect();
        let jumps = self.references(&found).into_iter().filter(Instruction::is_jmp_near_indirect);
        // A stub may start with `endbr64`.
        found.extend(jumps.flat_map(|jump| [jump.ip(), jump.ip().wrapping_sub(4)]).collect::<Vec<_>>());
        found
    }

    /// `_Unwind_Backtrace`, by its name or else by its shape: it calls its first argument with a context on the stack and
    /// its second, and knows the code for the end of the stack. Wrapping a function that only looks alike does no harm.
    fn frame_walkers(&self, landmarks: &[u64]) -> Vec<u64> {
        if let Some(symbol) = self.0.symbol_named(WALK) {
            return vec![symbol.start.0];
        }
        let calls_back = |instruction: &Instruction, values: &values::Values| {
            instruction.is_call_near_indirect()
                && values.of(instruction.op0_register()) == Value::Initial(Register::RDI)
                && values.of(Register::RSI) == Value::Initial(Register::RSI)
                && matches!(values.of(Register::RDI), Value::Stack(_))
        };
        // Its wrapper passes on no other arguments.
        let takes_more = |instruction: &Instruction, values: &values::Values| {
            let is_third = values.of(instruction.op1_register().full_register()) == Value::Initial(Register::RDX);
            is_third && instruction.code() == Code::Mov_rm64_r64 && instruction.op0_register().is_gpr64()
        };
        let starts = self.0.function_starts().map(|start| start.0);
        starts
            .filter(|start| landmarks.iter().any(|landmark| landmark.abs_diff(*start) < LIBRARY_SPAN))
            .filter(|&start| self.0.function_at(Svma(start)).is_some_and(|it| it.end.0 - it.start.0 < LONGEST_FUNCTION))
            .filter(|&start| self.any(start, calls_back) && !self.any(start, takes_more))
            .filter(|&start| {
                self.any(start, |instruction, _| instruction.try_immediate(1).is_ok_and(|it| it == END_OF_STACK))
            })
            .collect()
    }
}
