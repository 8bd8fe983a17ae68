//! The programs that speed-ups are measured on, and how to get one round of work out of each.

use std::fs;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::{host, packages};

pub const POSTGRES_BIN: &str = "/usr/lib/postgresql/15/bin";
/// PostgreSQL does not run as root.
pub const NOBODY: u32 = 65534;
const PICORV32: &str = "pythondata-cpu-picorv32==1.0.post218";

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Workload {
    Postgres,
    Sqlite,
    Llvm,
    Verilator,
    Php,
    Lua,
    Python,
}

/// Gives the text for a round, by its number.
pub type Request = Box<dyn Fn(u64) -> String>;

fn always(text: String) -> Request {
    Box::new(move |_| text.clone())
}

/// A process that answers `request` on its standard input with output that ends in `ROUND_END`.
pub struct Program {
    pub path: PathBuf,
    pub arguments: Vec<String>,
    pub setup: Option<String>,
    pub request: Request,
    pub user: Option<u32>,
}

pub fn driver(name: &str) -> PathBuf {
    host::root().join("xtask/workloads").join(name)
}

pub fn build_dir(sh: &Shell) -> Result<PathBuf> {
    Ok(sh.create_dir(host::cache_dir()?.join("bench"))?)
}

/// Builds `xtask/kernels/NAME.c` with `-O2` and `flags`.
pub fn kernel(sh: &Shell, name: &str, flags: &[&str]) -> Result<PathBuf> {
    program(sh, &format!("xtask/kernels/{name}.c"), flags)
}

/// Builds a C file, given from the top of the checkout.
pub fn program(sh: &Shell, source: &str, flags: &[&str]) -> Result<PathBuf> {
    packages::install(sh, &["gcc", "libc6-dev"])?;
    let source = host::root().join(source);
    let name = source.file_stem().unwrap_or_default();
    let program = sh.create_dir(host::target_dir().join("kernels").join(flags.concat()))?.join(name);
    cmd!(sh, "gcc -O2 {flags...} {source} -o {program}").quiet().run()?;
    Ok(program)
}

impl Workload {
    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    pub fn description(self) -> &'static str {
        match self {
            Self::Postgres => "PostgreSQL 15 in single-user mode: a read-mostly mix of statements",
            Self::Sqlite => "The same statements, in memory",
            Self::Llvm => "libLLVM 22 optimizes and compiles a C++ file",
            Self::Verilator => "A Verilator model of 48 PicoRV32 cores",
            Self::Php => "Routes, decodes, sorts and renders pages",
            Self::Lua => "Builds, parses and sorts records",
            Self::Python => "Parses, prints and compares source code",
        }
    }

    /// The distribution's build of the program, installed or built now if need be.
    pub fn stock(self, sh: &Shell) -> Result<PathBuf> {
        let packaged = |package: &str, path: &str| packages::install(sh, &[package]).map(|()| path.into());
        match self {
            Self::Postgres => packaged("postgresql-15", &format!("{POSTGRES_BIN}/postgres")),
            Self::Sqlite => packaged("sqlite3", "/usr/bin/sqlite3"),
            Self::Llvm => compiler(sh),
            Self::Verilator => model(sh, "cores", &[]),
            Self::Php => packaged("php-cli", "/usr/bin/php"),
            Self::Lua => packaged("lua5.4", "/usr/bin/lua5.4"),
            Self::Python => packaged("python3", "/usr/bin/python3"),
        }
    }

    /// How to run one copy of `path`, which is some build of this workload's program. Its files go in `scratch`.
    pub fn program(self, sh: &Shell, path: &Path, scratch: &Path) -> Result<Program> {
        let with = |arguments: &[&str]| {
            let arguments = arguments.iter().map(ToString::to_string).collect();
            Program { path: path.into(), arguments, setup: None, request: always("\n".into()), user: None }
        };
        let script = |name: &str| with(&[&driver(name).to_string_lossy()]);
        let setup = Some(format!("{TABLE}{END}"));
        Ok(match self {
            Self::Postgres => {
                let data = cluster(sh, scratch)?;
                // The build may be in a folder that only root can enter.
                let copy = if path.starts_with("/usr") { path.into() } else { data.with_extension("postgres") };
                if copy != path {
                    fs::copy(path, &copy)?;
                }
                let flags = ["--single", "-F", "-c", "jit=off", "-c", "synchronous_commit=off", "-D"];
                let program = with(&[&flags[..], &[&data.to_string_lossy(), "postgres"]].concat());
                Program { path: copy, setup, request: always(statements(60)), user: Some(NOBODY), ..program }
            }
            Self::Sqlite => Program { setup, request: always(statements(300)), ..with(&["-batch", ":memory:"]) },
            Self::Llvm => Program {
                request: always(format!("{}\n", bitcode(sh, &driver("compile_input.cpp"))?.display())),
                ..with(&[])
            },
            Self::Verilator => with(&[]),
            Self::Php => script("pages.php"),
            Self::Lua => script("orders.lua"),
            Self::Python => script("sources.py"),
        })
    }
}

/// A new folder in `scratch` that belongs to `NOBODY`.
pub fn private_dir(scratch: &Path) -> Result<PathBuf> {
    fs::set_permissions(scratch, fs::Permissions::from_mode(0o755))?;
    let dir = scratch.join(fs::read_dir(scratch)?.count().to_string());
    fs::create_dir(&dir)?;
    chown(&dir, Some(NOBODY), Some(NOBODY))?;
    Ok(dir)
}

/// What to put before a command to run it as `NOBODY`.
pub fn as_nobody() -> [String; 4] {
    ["setpriv".into(), format!("--reuid={NOBODY}"), format!("--regid={NOBODY}"), "--clear-groups".into()]
}

/// An empty PostgreSQL cluster.
pub fn cluster(sh: &Shell, scratch: &Path) -> Result<PathBuf> {
    let (data, nobody, _in_scratch) = (private_dir(scratch)?, as_nobody(), sh.push_dir(scratch));
    cmd!(sh, "env {nobody...} {POSTGRES_BIN}/initdb --no-sync --locale=C --auth=trust -D {data}").quiet().read()?;
    Ok(data)
}

fn compiler(sh: &Shell) -> Result<PathBuf> {
    packages::install(sh, &["clang-22", "llvm-22-dev", "gcc", "g++"])?;
    let (program, source) = (build_dir(sh)?.join("compile"), driver("compile.c"));
    let flags = cmd!(sh, "llvm-config-22 --cflags --ldflags --libs").quiet().read()?;
    cmd!(sh, "cc -O2 {source} -o {program}").args(flags.split_whitespace()).quiet().run()?;
    bitcode(sh, &driver("compile_input.cpp")).map(|_| program)
}

/// A C++ file, before any optimization. It is compiled once.
pub fn bitcode(sh: &Shell, source: &Path) -> Result<PathBuf> {
    let bitcode = build_dir(sh)?.join(source.file_name().unwrap_or_default()).with_extension("bc");
    if !bitcode.exists() {
        cmd!(sh, "clang++-22 -O2 -Xclang -disable-llvm-passes -emit-llvm -c {source} -o {bitcode}").quiet().run()?;
    }
    Ok(bitcode)
}

/// 48 PicoRV32 cores, compiled by Verilator with extra `flags`.
pub fn model(sh: &Shell, name: &str, flags: &[&str]) -> Result<PathBuf> {
    let (dir, rtl) = (build_dir(sh)?.join(name), build_dir(sh)?.join("rtl"));
    if !dir.join("Vcores").exists() {
        packages::install(sh, &["verilator", "g++", "make", "python3-pip"])?;
        cmd!(sh, "python3 -m pip install --quiet --upgrade --no-deps --target {rtl} {PICORV32}").run()?;
        let sources = [driver("cores.v"), rtl.join("pythondata_cpu_picorv32/verilog/picorv32.v"), driver("cores.cpp")];
        let options =
            ["--cc", "--exe", "--build", "-j", "2", "-O3", "-Wno-fatal", "--no-timing", "-MAKEFLAGS", "OPT_FAST=-O2"];
        cmd!(sh, "verilator {options...} {flags...} --top-module cores --Mdir {dir} {sources...}").output()?;
    }
    Ok(dir.join("Vcores"))
}

pub const END: &str = "SELECT 'ROUND_' || 'END';\n";
const TABLE: &str = "CREATE TABLE item (id integer PRIMARY KEY, k integer, c text, hits integer);\n\
    INSERT INTO item WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 20000) \
    SELECT i, i * 31 % 20000 + 1, 'item-' || (i * 17 % 9973), 0 FROM n;\n\
    ANALYZE;\n";

/// The statement mix of a read-mostly OLTP benchmark, plus a join and a grouping.
fn statements(transactions: u32) -> String {
    let transaction = |key: u32| {
        let span = format!("id BETWEEN {key} AND {}", key + 9);
        let points = (0..5).map(move |n| format!("SELECT c FROM item WHERE id = {}", key + n * 13));
        points.chain([
            format!("SELECT sum(k) FROM item WHERE {span}"),
            format!("SELECT DISTINCT substr(c, 1, 6) FROM item WHERE {span} ORDER BY 1 LIMIT 2"),
            format!("SELECT b.c FROM item a JOIN item b ON b.id = a.k WHERE a.id = {key}"),
            format!("SELECT k % 3, count(*) FROM item WHERE {span} GROUP BY 1 ORDER BY 1 LIMIT 1"),
            format!("UPDATE item SET hits = hits + 1 WHERE id = {key}"),
        ])
    };
    let all = (0..transactions).flat_map(|n| transaction(n * 7919 % 19000 + 1));
    all.map(|statement| statement + ";\n").chain([END.into()]).collect()
}
