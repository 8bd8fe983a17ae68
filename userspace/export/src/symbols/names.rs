//! Mangled and readable names.

use std::fmt::{self, Write};

use cpp_demangle::{DemangleOptions, Symbol};

/// A short mangled name can expand exponentially, so a longer result than this is abandoned.
const MAX_DEMANGLED_BYTES: usize = 16 << 10;

/// Replaces control characters, which could end a record of a text format or command a terminal.
pub fn printable(text: &str) -> String {
    text.replace(char::is_control, "\u{fffd}")
}

/// A Rust or C++ name as its source spells it. Any other name is returned as it is.
pub fn demangle(name: &str) -> String {
    match name.strip_suffix("@plt") {
        Some(name) => demangle_with(name, DemangleOptions::new()) + "@plt",
        None => demangle_with(name, DemangleOptions::new()),
    }
}

/// Whether a user may mean `symbol` by `wanted`: mangled, demangled, or demangled without parameters.
pub fn is_called(symbol: &str, wanted: &str) -> bool {
    let bare = DemangleOptions::new().no_params().no_return_type();
    symbol == wanted
        || (symbol.starts_with('_') && (demangle_with(symbol, bare) == wanted || demangle(symbol) == wanted))
}

/// The name that a compiler knew the function by, without the suffixes of its copies and fragments.
pub fn canonical(name: &str) -> &str {
    let suffixes = [".llvm.", ".part.", ".cold", ".isra.", ".constprop.", ".lto_priv.", ".__part.", "@"];
    &name[..suffixes.iter().filter_map(|suffix| name.find(suffix)).filter(|&at| at > 0).min().unwrap_or(name.len())]
}

fn demangle_with(name: &str, options: DemangleOptions) -> String {
    // The suffix of -funique-internal-linkage-names is a hash that means nothing to people.
    let name = name.split_once(".__uniq.").map_or(name, |(plain, _)| plain);
    let mut text = Bounded(String::new());
    let result = match rustc_demangle::try_demangle(name) {
        Ok(rust) => write!(text, "{rust:#}"),
        Err(_) if name.starts_with("_Z") => {
            Symbol::new(name).map_err(|_| fmt::Error).and_then(|symbol| symbol.structured_demangle(&mut text, &options))
        }
        Err(_) => Err(fmt::Error),
    };
    printable(if result.is_ok() { &text.0 } else { name })
}

struct Bounded(String);

impl Write for Bounded {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.0.push_str(text);
        if self.0.len() > MAX_DEMANGLED_BYTES { Err(fmt::Error) } else { Ok(()) }
    }
}
