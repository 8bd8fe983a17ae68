//! `cargo xtask lint`: checks the code that `cargo fmt` and `cargo clippy` do not reach from the main workspace.
//! It also looks for import circles. `ebpf/` needs its own toolchain, so `build-ebpf --check` covers it.

mod imports;

use std::path::{Path, PathBuf};

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::{host, kubernetes, packages};

/// Pinned, so that a new release of a linter never fails code that has not changed.
const PYTHON_TOOLS: [&str; 3] = ["ruff==0.17.8", "mypy==2.5.0", "types-gdb==16.3.0.20260712"];
/// The crates in `userspace/` whose files may form no import circle.
const LAYERED_CRATES: [&str; 3] = ["policy", "controller", "process"];

/// Lint the shell, C, C++, Python and JavaScript code, the playbooks, the chart and the shop's Rust, and find import circles
#[derive(clap::Args)]
pub struct Args {
    /// Only look for import circles
    #[arg(long)]
    imports: bool,
}

pub fn run(sh: &Shell, args: &Args) -> Result<()> {
    import_circles(sh)?;
    if args.imports {
        return Ok(());
    }
    packages::install(sh, &["cppcheck", "gcc", "git", "libc6-dev", "shellcheck"])?;
    shell(sh)?;
    c_and_cxx(sh)?;
    python(sh)?;
    playbooks(sh)?;
    chart(sh)?;
    torture_programs(sh)?;
    go(sh)?;
    javascript(sh)?;
    shop(sh)
}

/// The files that match one of git's `patterns`, whether committed yet or not.
fn files(sh: &Shell, patterns: &[&str]) -> Result<Vec<String>> {
    let listing = cmd!(sh, "git ls-files -z --cached --others --exclude-standard -- {patterns...}").read()?;
    Ok(listing.split_terminator('\0').filter(|file| sh.path_exists(file)).map(str::to_owned).collect())
}

fn import_circles(sh: &Shell) -> Result<()> {
    let mut circles = Vec::new();
    for name in LAYERED_CRATES {
        let root = Path::new("userspace").join(name).join("src/lib.rs");
        circles.extend(imports::circles(&root, &|file| sh.read_file(file).ok())?.iter().map(|edges| edges.join("\n")));
    }
    anyhow::ensure!(circles.is_empty(), "these files import each other in circles:\n\n{}", circles.join("\n\n"));
    Ok(())
}

fn shell(sh: &Shell) -> Result<()> {
    let scripts = files(sh, &["*.sh", ".ci/run"])?;
    Ok(cmd!(sh, "shellcheck {scripts...}").run()?)
}

fn c_and_cxx(sh: &Shell) -> Result<()> {
    let sources = files(sh, &["*.c", "*.cc", "*.cpp"])?;
    let checks = ["--enable=warning,portability", "--library=posix,gnu", "--inline-suppr", "--error-exitcode=1"];
    Ok(cmd!(sh, "cppcheck --quiet {checks...} {sources...}").run()?)
}

fn python(sh: &Shell) -> Result<()> {
    let all = files(sh, &["*.py"])?;
    if all.is_empty() {
        return Ok(());
    }
    let tools = install_python_tools(sh)?;
    cmd!(sh, "{tools}/ruff check --no-cache {all...}").run()?;
    let cache = host::target_dir().join("mypy");
    let sources = files(sh, &["*.py", ":!tests/", ":!*/tests/*"])?;
    if !sources.is_empty() {
        cmd!(sh, "{tools}/mypy --strict --cache-dir {cache} {sources...}").run()?;
    }
    Ok(())
}

fn playbooks(sh: &Shell) -> Result<()> {
    packages::install(sh, &["ansible-core", "ansible-lint"])?;
    let _in_fleet = sh.push_dir("scripts/fleet");
    let lint = cmd!(sh, "ansible-lint --offline --nocolor --strict --profile production").env("LC_ALL", "C.UTF-8");
    // Ansible refuses streams that do not block, which CI's may be.
    let output = lint.ignore_status().output()?;
    let said = [output.stdout, output.stderr].concat();
    anyhow::ensure!(output.status.success(), "ansible-lint disagrees:\n{}", String::from_utf8_lossy(&said));
    Ok(())
}

fn chart(sh: &Shell) -> Result<()> {
    let (helm, values) = (kubernetes::helm(sh)?, "image.repository=reopt,metrics.enabled=true,metrics.operator=true");
    Ok(cmd!(sh, "{helm} lint --strict --set {values} packaging/chart").run()?)
}

fn javascript(sh: &Shell) -> Result<()> {
    packages::install(sh, &["eslint", "node-typescript"])?;
    // A Node.js from elsewhere does not look in Debian's folders by itself.
    let _modules = sh.push_env("NODE_PATH", "/usr/share/nodejs:/usr/lib/nodejs");
    let (all, sources) = (files(sh, &["*.js"])?, files(sh, &["userspace/*.js"])?);
    cmd!(sh, "eslint --format unix --no-eslintrc --config xtask/eslint.json {all...}").run()?;
    Ok(cmd!(sh, "tsc --noEmit --strict --allowJs --checkJs --target es2020 --typeRoots none {sources...}").run()?)
}

/// Returns the folder of the programs.
fn install_python_tools(sh: &Shell) -> Result<PathBuf> {
    packages::install(sh, &["python3-venv"])?;
    let environment = host::cache_dir()?.join("python");
    if !environment.join("bin/pip").exists() {
        cmd!(sh, "python3 -m venv {environment}").run()?;
    }
    cmd!(sh, "{environment}/bin/pip install --quiet {PYTHON_TOOLS...}").run()?;
    Ok(environment.join("bin"))
}

/// The one in Java is compiled with all of javac's lints.
fn torture_programs(sh: &Shell) -> Result<()> {
    packages::install(sh, &["nodejs"])?;
    let _in_programs = sh.push_dir("xtask/src/torture/programs");
    let scratch = host::target_dir().join("panics.rmeta");
    cmd!(sh, "rustfmt --edition=2024 --check panics.rs").run()?;
    cmd!(sh, "clippy-driver --edition=2024 -Dwarnings --emit=metadata -o {scratch} panics.rs").run()?;
    cmd!(sh, "node --check trees.js").run()?;
    Ok(())
}

/// The tests compile their D, Ada and Objective-C with every warning as an error.
fn go(sh: &Shell) -> Result<()> {
    packages::install(sh, &["golang-go"])?;
    for file in files(sh, &["*.go"])? {
        let unformatted = cmd!(sh, "gofmt -d {file}").read()?;
        anyhow::ensure!(unformatted.is_empty(), "gofmt disagrees:\n{unformatted}");
        cmd!(sh, "go vet {file}").run()?;
    }
    Ok(())
}

fn shop(sh: &Shell) -> Result<()> {
    let target_dir = host::target_dir().join("shop/lint");
    let _in_shop = sh.push_dir("xtask/shop");
    cmd!(sh, "cargo fmt --check").run()?;
    Ok(cmd!(sh, "cargo clippy --locked --all-targets --target-dir {target_dir} -- -D warnings").run()?)
}
