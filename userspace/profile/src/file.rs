//! The file format: JSON Lines, with a header first and an `end` record last, so that truncation always shows.
//!
//! Records from `function` to `loop` belong to the `module` record before them. A location is a pair of a module's
//! position in the file and an address. These types are the format; the public ones can change without changing it.

mod read;
mod write;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

const FORMAT: &str = "reopt-profile";
const VERSION: u64 = 1;

type Place = (usize, u64);

/// The part of the header that every version keeps.
#[derive(Serialize, Deserialize)]
struct Signature {
    format: String,
    version: u64,
}

#[derive(Serialize, Deserialize)]
struct Header {
    #[serde(flatten)]
    signature: Signature,
    kind: KindName,
    modules: usize,
    duration_ns: Option<u64>,
    duty_cycle: Option<f64>,
    sample_period_ns: Option<u64>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum KindName {
    Instrumented,
    Sampled,
    PartialSampled,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Record {
    Module {
        build_id: String,
        path: String,
        /// Only for a path that is not UTF-8.
        #[serde(skip_serializing_if = "Option::is_none")]
        path_bytes: Option<Vec<u8>>,
        main: bool,
    },
    Function {
        start: u64,
        end: u64,
        coverage: CoverageName,
        #[serde(skip_serializing_if = "Option::is_none")]
        deoptimizations: Option<BTreeMap<String, u64>>,
    },
    /// Start, end, count.
    Block(u64, u64, u64),
    /// Address, target, fall-through, taken, not taken.
    Branch(u64, u64, u64, u64, u64),
    Site(SiteRecord),
    Loop {
        header: u64,
        iterations: u64,
        exits: u64,
        /// Blocks, path register value, count.
        paths: Vec<(Vec<u64>, u64, u64)>,
    },
    Stack(Vec<Place>, u64),
    /// Calls, target, count.
    Context(Vec<Place>, Place, u64),
    End {
        records: u64,
    },
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum CoverageName {
    Counted,
    Partial(String),
    Unknown(String),
}

#[derive(Serialize, Deserialize)]
struct SiteRecord {
    address: u64,
    end: u64,
    kind: SiteKindName,
    #[serde(skip_serializing_if = "Option::is_none")]
    targets: Option<TallyRecord>,
    #[serde(skip_serializing_if = "Option::is_none")]
    receivers: Option<TallyRecord>,
    #[serde(skip_serializing_if = "Option::is_none")]
    thrown: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    cases: Option<Vec<u64>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    guard: Option<(u64, u64)>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum SiteKindName {
    Call,
    IndirectCall,
    Jump,
    IndirectJump,
}

#[derive(Serialize, Deserialize)]
struct TallyRecord {
    counts: Vec<(Place, u64)>,
    others: u64,
}
