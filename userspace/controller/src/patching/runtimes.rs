//! Files whose code must stay where it is, known by a section, a symbol or a string that survives `strip`.

use std::ops::Range;

use memchr::memmem::Finder;
use reopt_image::{Image, Svma};
use reopt_rewrite::Refusal;

const CHUNK_BYTES: u64 = 1 << 20;
/// Bounds the time that a huge or malformed file takes.
const MAX_CHUNKS: usize = 512;
const RUST: &str = "RUST_BACKTRACE";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    /// This runtime's signal handlers or stack walkers make every part of its process unsafe to move.
    Process(&'static str),
    Module(Refusal),
}

enum Sign {
    Section(&'static str),
    /// The start of a function's name.
    Symbol(&'static str),
    /// In read-only data.
    Text(&'static str),
}

const SIGNS: &[(Sign, Verdict)] = {
    use Refusal::{ManagedRuntime, SelfHashing, SelfPatching};
    use Sign::{Section, Symbol, Text};
    use Verdict::{Module, Process};
    &[
        (Section(".gopclntab"), Process("Go")),
        (Section(".go.buildinfo"), Process("Go")),
        (Section(".note.go.buildid"), Process("Go")),
        (Section(".go_export"), Process("Go")),
        (Text("GOTRACEBACK"), Process("Go")),
        (Symbol("__sanitizer_set_report_path"), Process("sanitizer")),
        (Text("SanitizerTool"), Process("sanitizer")),
        (Symbol("JVM_GC"), Process("Java")),
        (Section(".svm_heap"), Process("GraalVM")),
        (Symbol("coreclr_initialize"), Process(".NET")),
        (Symbol("mono_jit_init"), Process("Mono")),
        (Symbol("Dart_Initialize"), Process("Dart")),
        (Symbol("caml_call_gc"), Process("OCaml")),
        (Text("OCAMLRUNPARAM"), Process("OCaml")),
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
    (found.or_else(|| is_fips_provider().then_some(Verdict::Module(Refusal::SelfHashing))), texts.contains(&RUST))
}

fn texts_in(image: &Image) -> Vec<&'static str> {
    const OVERLAP: u64 = 64;
    let wanted = SIGNS.iter().filter_map(|(sign, _)| if let Sign::Text(text) = sign { Some(*text) } else { None });
    let mut missing: Vec<(&str, Finder)> = wanted.chain([RUST]).map(|text| (text, Finder::new(text))).collect();
    let read_only = image.segments.iter().filter(|segment| !segment.writable);
    let read_only = read_only.map(|segment| segment.start..Svma(segment.start.0.saturating_add(segment.file_size)));
    let ranges: Vec<Range<Svma>> = image.section(".rodata").map_or_else(|| read_only.collect(), |range| vec![range]);
    let chunks = ranges.iter().flat_map(|range| {
        let starts = (range.start.0..range.end.0).step_by(CHUNK_BYTES as usize);
        starts.map(|at| image.read(Svma(at), (CHUNK_BYTES + OVERLAP).min(range.end.0 - at)).unwrap_or_default())
    });
    let mut found = Vec::new();
    for bytes in chunks.take(MAX_CHUNKS) {
        found.extend(missing.extract_if(.., |(_, finder)| finder.find(&bytes).is_some()).map(|(text, _)| text));
    }
    found
}
