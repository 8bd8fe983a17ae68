//! Files whose code must stay where it is, known by a section, a symbol or a string that survives `strip`.

mod chunks;
mod text_bounds;

use std::ops::Range;

use memchr::memmem::Finder;
use reopt_image::{Image, Svma};
use reopt_rewrite::Refusal;
use serde::{Deserialize, Serialize};

use self::chunks::{MAX_CHUNKS, chunks};

const RUST: &str = "RUST_BACKTRACE";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Verdict {
    Module(Refusal),
    /// Why no part of its process is safe to move. No code is stored for such a file.
    #[serde(skip)]
    Process(Why),
}

/// Under its own name, `serde` would try to borrow it from what it reads.
type Why = &'static str;

enum Sign {
    Section(&'static str),
    /// The start of a function's name.
    Symbol(&'static str),
    /// In read-only data.
    Text(&'static str),
}

/// Its signal handlers or stack walkers would not know a copy.
macro_rules! runtime {
    ($name:literal) => {
        Verdict::Process(concat!("the ", $name, " runtime looks up its own program counters"))
    };
}

/// Writes to that file pass every protection, so nothing would tell us that a copy is stale.
const WRITES_OWN_MEMORY: Verdict = Verdict::Process("it can rewrite any of its code unseen, through /proc/self/mem");

const SIGNS: &[(Sign, Verdict)] = {
    use Refusal::{ManagedRuntime, SelfHashing, SelfPatching};
    use Sign::{Section, Symbol, Text};
    use Verdict::Module;
    &[
        (Section(".gopclntab"), runtime!("Go")),
        (Section(".go.buildinfo"), runtime!("Go")),
        (Section(".note.go.buildid"), runtime!("Go")),
        (Section(".go_export"), runtime!("Go")),
        (Text("GOTRACEBACK"), runtime!("Go")),
        (Symbol("__sanitizer_set_report_path"), runtime!("sanitizer")),
        (Text("SanitizerTool"), runtime!("sanitizer")),
        (Symbol("JVM_GC"), runtime!("Java")),
        (Section(".svm_heap"), runtime!("GraalVM")),
        (Symbol("coreclr_initialize"), runtime!(".NET")),
        (Symbol("mono_jit_init"), runtime!("Mono")),
        (Symbol("Dart_Initialize"), runtime!("Dart")),
        (Symbol("caml_call_gc"), runtime!("OCaml")),
        (Text("OCAMLRUNPARAM"), runtime!("OCaml")),
        (Text("/proc/self/mem\0"), WRITES_OWN_MEMORY),
        (Text("/proc/thread-self/mem\0"), WRITES_OWN_MEMORY),
        (Symbol("_ZN2v87Isolate"), Module(ManagedRuntime)),
        (Text("v8::HandleScope::CreateHandle()"), Module(ManagedRuntime)),
        (Section(".llvm_stackmaps"), Module(ManagedRuntime)),
        (Section(".llvm_faultmaps"), Module(ManagedRuntime)),
        (Section("__ex_table"), Module(ManagedRuntime)),
        (Section("__patchable_function_entries"), Module(SelfPatching)),
        (Section("xray_instr_map"), Module(SelfPatching)),
        (Section("__jump_table"), Module(SelfPatching)),
        (Symbol("BORINGSSL_integrity_test"), Module(SelfHashing)),
        (Symbol("FIPS_incore_fingerprint"), Module(SelfHashing)),
        (Symbol("SymCryptModuleInit"), Module(SelfHashing)),
        (Symbol("wolfCrypt_GetCoreHash_fips"), Module(SelfHashing)),
        (Text("FIPS integrity test"), Module(SelfHashing)),
    ]
};

/// `name` is the file's. Also returns whether it holds Rust's standard library.
pub(crate) fn recognise(image: &Image, name: &str) -> (Option<Verdict>, bool) {
    let texts = texts_in(image);
    let shows = |sign: &Sign| match sign {
        Sign::Section(name) => image.section(name).is_some(),
        Sign::Symbol(prefix) => image.symbols().iter().any(|symbol| symbol.name.starts_with(prefix)),
        Sign::Text(text) => texts.contains(text),
    };
    let is_fips_provider = || name.contains("fips") && image.symbol_named("OSSL_provider_init").is_some();
    let found = SIGNS.iter().find(|(sign, _)| shows(sign)).map(|(_, verdict)| *verdict);
    let found = found.or_else(|| is_fips_provider().then_some(Verdict::Module(Refusal::SelfHashing)));
    // The loader takes its own bounds only to know its callers.
    let reads_itself = || image.debug_state.is_none() && text_bounds::are_taken(image);
    (found.or_else(|| reads_itself().then_some(Verdict::Module(Refusal::SelfReading))), texts.contains(&RUST))
}

fn texts_in(image: &Image) -> Vec<&'static str> {
    let wanted = SIGNS.iter().filter_map(|(sign, _)| if let Sign::Text(text) = sign { Some(*text) } else { None });
    let mut missing: Vec<(&str, Finder)> = wanted.chain([RUST]).map(|text| (text, Finder::new(text))).collect();
    let read_only = image.segments.iter().filter(|segment| !segment.writable);
    let read_only = read_only.map(|segment| segment.start..Svma(segment.start.0.saturating_add(segment.file_size)));
    let ranges: Vec<Range<Svma>> = image.section(".rodata").map_or_else(|| read_only.collect(), |range| vec![range]);
    let mut found = Vec::new();
    for (_, bytes) in ranges.into_iter().flat_map(|range| chunks(image, range)).take(MAX_CHUNKS) {
        found.extend(missing.extract_if(.., |(_, finder)| finder.find(&bytes).is_some()).map(|(text, _)| text));
    }
    found
}
