//! Builds from Debian's source packages that keep their relocations, as BOLT needs.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use super::workloads::{self, POSTGRES_BIN, Workload, build_dir};
use crate::packages;

/// BOLT cannot follow GCC's `.cold` parts.
const COMPILE: &str = "-O2 -fno-pie -fno-reorder-blocks-and-partition";
const LINK: &str = "-no-pie -Wl,--emit-relocs,-z,now";

/// `None` for the programs that are not compared with BOLT.
pub fn with_relocations(sh: &Shell, workload: Workload) -> Result<Option<PathBuf>> {
    let program = build_dir(sh)?.join(format!("{}-relocs", workload.name()));
    if !program.exists() {
        let Some(built) = build(sh, workload, "")? else { return Ok(None) };
        sh.copy_file(built, &program)?;
    }
    Ok(Some(program))
}

/// The same with GCC's profile-guided and link-time optimization. `train` runs the instrumented build.
pub fn guided(sh: &Shell, workload: Workload, train: &dyn Fn(&Path) -> Result<()>) -> Result<PathBuf> {
    let program = build_dir(sh)?.join(format!("{}-guided", workload.name()));
    if !program.exists() {
        let scratch = sh.create_temp_dir()?;
        let counts = workloads::private_dir(scratch.path())?.display().to_string();
        let build = |flags: String| build(sh, workload, &flags)?.context("it cannot be built from source");
        train(&build(format!("-fprofile-generate={counts}"))?)?;
        ensure!(!sh.read_dir(&counts)?.is_empty(), "the instrumented {} wrote no counts", workload.name());
        sh.copy_file(build(format!("-fprofile-use={counts} -fprofile-correction -flto=auto"))?, &program)?;
    }
    Ok(program)
}

/// From fresh sources, always in the same folder, with `more` flags for the compiler and the linker.
fn build(sh: &Shell, workload: Workload, more: &str) -> Result<Option<PathBuf>> {
    packages::install(sh, &["bison", "bzip2", "dpkg-dev", "flex", "gcc", "make", "tcl"])?;
    let jobs = format!("-j{}", std::thread::available_parallelism()?);
    let flags = [COMPILE, LINK, more].into_iter().flat_map(str::split_whitespace);
    Ok(Some(match workload {
        Workload::Postgres => {
            let _in_source = sh.push_dir(source(sh, "postgresql-15")?);
            let features = ["--without-readline", "--without-zlib", "--with-system-tzdata=/usr/share/zoneinfo"];
            let (places, flags) = (
                [format!("--bindir={POSTGRES_BIN}"), "--datadir=/usr/share/postgresql/15".into()],
                [format!("CFLAGS={COMPILE}"), format!("LDFLAGS_EX={LINK}"), "LDFLAGS=-no-pie".into()],
            );
            cmd!(sh, "sh configure {features...} {places...} {flags...}").output()?;
            cmd!(sh, "make {jobs} -C src/backend generated-headers").output()?;
            for (part, goal) in [("port", "libpgport_srv.a"), ("common", "libpgcommon_srv.a"), ("backend", "all")] {
                cmd!(sh, "make {jobs} -C src/{part} COPT={more} {goal}").output()?;
            }
            sh.current_dir().join("src/backend/postgres")
        }
        Workload::Sqlite => {
            let _in_source = sh.push_dir(source(sh, "sqlite3")?);
            cmd!(sh, "sh configure").output()?;
            cmd!(sh, "make sqlite3.c shell.c").output()?;
            cmd!(sh, "gcc {flags...} shell.c sqlite3.c -o program -lm").output()?;
            sh.current_dir().join("program")
        }
        Workload::Lua => {
            let _in_source = sh.push_dir(source(sh, "lua5.4")?.join("src"));
            sh.write_file("lua5.4-deb-multiarch.h", "#define DEB_HOST_MULTIARCH \"x86_64-linux-gnu\"\n")?;
            let is_source =
                |path: &PathBuf| path.extension().is_some_and(|end| end == "c") && !path.ends_with("luac.c");
            let sources = sh.read_dir(".")?.into_iter().filter(is_source);
            cmd!(sh, "gcc {flags...} -DLUA_USE_LINUX {sources...} -o program -lm").output()?;
            sh.current_dir().join("program")
        }
        Workload::Verilator => workloads::model(sh, "cores-relocs", &["-CFLAGS", COMPILE, "-LDFLAGS", LINK])?,
        Workload::Llvm | Workload::Php | Workload::Python => return Ok(None),
    }))
}

/// Unpacks the source package of Debian's last point release, with lists of its own so that apt's set-up stays as it is.
pub fn source(sh: &Shell, package: &str) -> Result<PathBuf> {
    let (apt, dir) = (build_dir(sh)?.join("apt"), build_dir(sh)?.join(package));
    sh.create_dir(apt.join("lists/partial"))?;
    packages::update(sh)?;
    let (format, filters) =
        ("deb-src $(REPO_URI) $(RELEASE) $(COMPONENT)", ["Label: Debian", "Component: main", "Identifier: Packages"]);
    sh.write_file(
        apt.join("sources.list"),
        cmd!(sh, "apt-get indextargets --format {format} {filters...}").read()? + "\n",
    )?;
    let places = [
        ("Etc::SourceList", "sources.list"),
        ("Etc::SourceParts", "lists/partial"),
        ("State::Lists", "lists"),
        ("Cache", ""),
    ];
    let options = &places.map(|(key, path)| format!("-oDir::{key}={}", apt.join(path).display()));
    cmd!(sh, "apt-get {options...} update -qq").output()?;
    sh.remove_path(&dir)?;
    let _in_dir = sh.push_dir(sh.create_dir(&dir)?);
    cmd!(sh, "apt-get {options...} source -qq --only-source {package}").output()?;
    sh.read_dir(&dir)?.into_iter().find(|path| path.is_dir()).with_context(|| format!("apt unpacked no {package}"))
}
