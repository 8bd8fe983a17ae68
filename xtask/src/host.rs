//! Where things are on the developer's machine, and how to become root there.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

/// The top of the checkout.
pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is a folder of the checkout")
}

/// A shell at the top of the checkout.
pub fn shell() -> Result<Shell> {
    let sh = Shell::new()?;
    sh.change_dir(root());
    Ok(sh)
}

/// Where Cargo puts what it builds.
pub fn target_dir() -> PathBuf {
    root().join(env::var_os("CARGO_TARGET_DIR").unwrap_or_else(|| "target".into()))
}

/// Where tools and downloads go, so that they outlive `cargo clean` and serve every checkout.
pub fn cache_dir() -> Result<PathBuf> {
    let base = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".cache")));
    Ok(base.context("neither XDG_CACHE_HOME nor HOME is set")?.join("reopt-xtask"))
}

/// Whether `program` is on `PATH`.
pub fn has_program(program: &str) -> bool {
    env::split_paths(&env::var_os("PATH").unwrap_or_default()).any(|dir| dir.join(program).is_file())
}

/// What to put before a command that needs root: `sudo`, or nothing for root. Use it as `cmd!(sh, "{sudo...} ...")`.
pub fn sudo(sh: &Shell) -> Result<Option<&'static str>> {
    if cmd!(sh, "id -u").read()? == "0" {
        return Ok(None);
    }
    ensure!(has_program("sudo"), "this step needs root: run it as root, or install sudo");
    Ok(Some("sudo"))
}

/// Repeats this command as root, with flags that name what has been `built` meanwhile.
pub fn run_again_as_root(sh: &Shell, built: &[(&str, PathBuf)]) -> Result<()> {
    let (sudo, xtask, arguments) = (sudo(sh)?, env::current_exe()?, env::args_os().skip(1));
    let mut variables = vec![format!("PATH={}", sh.var("PATH")?), format!("HOME={}", sh.var("HOME")?)];
    // Root's files do not belong in the user's cache.
    variables.extend(sudo.map(|_| "XDG_CACHE_HOME=/var/cache".to_owned()));
    let flags = built.iter().flat_map(|(flag, path)| [flag.as_ref(), path.as_os_str()]);
    Ok(cmd!(sh, "env {sudo...} env {variables...} {xtask} {arguments...} {flags...}").quiet().run()?)
}

/// Builds the `reopt` of the tests, which checks for overflows. Returns its path.
pub fn build_with_checks(sh: &Shell) -> Result<PathBuf> {
    cmd!(sh, "cargo test --locked --workspace --test integration --no-run").run()?;
    Ok(target_dir().join("debug/reopt"))
}

/// Builds `reopt` for release and returns its path.
pub fn build_reopt(sh: &Shell) -> Result<PathBuf> {
    cmd!(sh, "cargo build --release --locked --package reopt").run()?;
    Ok(target_dir().join("release/reopt"))
}
