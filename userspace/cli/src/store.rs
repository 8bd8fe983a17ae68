//! `reopt store`, and opening the store for other commands.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use reopt_controller::{Limits, Listed, Options, Stage, Store};

use crate::say;
use crate::units::{count, show_size};

/// So much of a build ID is shown, and at least the second number must be given.
const SHOWN_DIGITS: usize = 12;
const FEWEST_DIGITS: usize = 4;
const VARIABLE: &str = "REOPT_STORE";

#[derive(clap::Args)]
pub struct Arguments {
    /// The store [default: $REOPT_STORE, or /var/lib/reopt for root, or reopt/store in the user's cache folder]
    #[arg(long, value_name = "DIR", global = true)]
    store: Option<PathBuf>,
    /// Print the list as JSON
    #[arg(long)]
    json: bool,
    #[command(subcommand)]
    action: Option<Action>,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Remove all that is stored of these programs, their profiles and verdicts too
    Remove {
        /// Names, or starts of build IDs
        #[arg(required_unless_present = "all")]
        programs: Vec<String>,
        /// Every program
        #[arg(long, conflicts_with = "programs")]
        all: bool,
    },
}

#[derive(clap::Args)]
pub struct BuildArguments {
    build_id: String,
    store: PathBuf,
    max_size: u64,
    max_memory: u64,
}

/// `None` if the environment says that there is to be none.
fn default_folder() -> Result<Option<PathBuf>> {
    if let Some(given) = std::env::var_os(VARIABLE) {
        return Ok((!given.is_empty()).then(|| given.into()));
    }
    if reopt_process::effective_user() == 0 {
        return Ok(Some(Store::AGENTS.into()));
    }
    let given = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let cache = given.or_else(|| Some(std::env::home_dir()?.join(".cache")));
    Ok(Some(cache.context("there is no home folder for the store: name one with --store")?.join("reopt/store")))
}

/// The `given` store, or else the default one.
pub fn choose(given: Option<&Path>, max_size: u64) -> Result<Option<Arc<Store>>> {
    let folder = given.map_or_else(default_folder, |given| Ok(Some(given.into())))?;
    folder.map(|folder| open(&folder, max_size)).transpose()
}

pub fn open(folder: &Path, max_size: u64) -> Result<Arc<Store>> {
    let opened = Store::open(folder, max_size);
    Ok(Arc::new(opened.map_err(|error| anyhow!("cannot use {} as the store: {error}", folder.display()))?))
}

/// The line for a store that serves only for profiles.
pub fn distrust(store: &Store) -> Option<String> {
    Some(format!("no code is taken from {} or stored there: {}", store.folder().display(), store.distrust()?))
}

pub fn build(BuildArguments { build_id, store, max_size, max_memory }: &BuildArguments) -> Result<ExitCode> {
    reopt_process::drop_inheritance();
    let limits = Limits { memory_bytes: *max_memory, ..Limits::default() };
    let options = Options { limits, tuning: reopt_controller::tuning()?, ..Options::default() };
    ensure!(store.is_dir(), "{} has been removed", store.display());
    reopt_controller::build(&*open(store, *max_size)?, build_id, &options)?;
    Ok(ExitCode::SUCCESS)
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    let folder = arguments.store.clone().map_or_else(default_folder, |given| Ok(Some(given)))?;
    let folder = folder.with_context(|| format!("{VARIABLE} is empty, so there is no store: name one with --store"))?;
    ensure!(arguments.store.is_none() || folder.exists(), "{}: there is no such folder", folder.display());
    let store = folder.exists().then(|| open(&folder, Store::DEFAULT_SIZE)).transpose()?;
    store.as_deref().and_then(distrust).into_iter().for_each(say);
    let listed = store.as_deref().map(Store::list).transpose()?.unwrap_or_default();
    let Some(Action::Remove { programs, all }) = &arguments.action else {
        let text = if arguments.json { format!("{:#}\n", json(&listed)) } else { table(&folder, &listed) };
        return crate::profile_io::finish(std::io::stdout().write_all(text.as_bytes()).map_err(Into::into));
    };
    let is_meant = |it: &Listed, word: &String| {
        it.name.as_ref() == Some(word) || (word.len() >= FEWEST_DIGITS && it.build_id.starts_with(word))
    };
    for word in programs {
        ensure!(listed.iter().any(|it| is_meant(it, word)), "{} has no program `{word}`", folder.display());
    }
    let chosen: Vec<&Listed> =
        listed.iter().filter(|it| *all || programs.iter().any(|word| is_meant(it, word))).collect();
    store.iter().try_for_each(|store| chosen.iter().try_for_each(|it| store.forget(&it.build_id)))?;
    say(format_args!(
        "removed {}, {}",
        count(chosen.len(), "program"),
        show_size(chosen.iter().map(|it| it.bytes).sum())
    ));
    Ok(ExitCode::SUCCESS)
}

fn table(folder: &Path, listed: &[Listed]) -> String {
    if listed.is_empty() {
        return format!("{} holds nothing.\n", folder.display());
    }
    let row = |[name, id, gain, size, used, state]: [&str; 6]| {
        format!("{name:<20} {id:<12} {gain:>6} {size:>9}  {used:<20} {state}\n")
    };
    let mut text = row(["PROGRAM", "BUILD ID", "GAIN", "SIZE", "LAST USE", "STATE"]);
    for it in listed {
        let setback = it.setback.as_ref().map(|why| format!("; the last build failed: {why}")).unwrap_or_default();
        text += &row([
            &it.name.as_deref().unwrap_or("-").escape_debug().to_string(),
            it.build_id.get(..SHOWN_DIGITS).unwrap_or(&it.build_id),
            &it.speedup.map_or("-".into(), |speedup| format!("{:.2}x", speedup.estimate)),
            &show_size(it.bytes),
            &last_use(it),
            &format!("{}{setback}", it.stage).replace(char::is_control, " "),
        ]);
    }
    text + &format!("{} in {}\n", show_size(listed.iter().map(|it| it.bytes).sum()), folder.display())
}

/// A file's time can be anything, and the formatter takes only some.
fn last_use(listed: &Listed) -> String {
    let time = listed.last_use.clamp(std::time::UNIX_EPOCH, std::time::SystemTime::now().max(std::time::UNIX_EPOCH));
    humantime::format_rfc3339_seconds(time).to_string()
}

fn json(listed: &[Listed]) -> serde_json::Value {
    let one = |it: &Listed| {
        serde_json::json!({
            "build_id": it.build_id,
            "name": it.name,
            "state": it.stage.name(),
            "reason": if let Stage::LeftAlone(why) = &it.stage { Some(why) } else { it.setback.as_ref() },
            "speedup": it.speedup,
            "install_seconds": it.install_seconds,
            "bytes": it.bytes,
            "last_use": last_use(it),
        })
    };
    listed.iter().map(one).collect()
}
