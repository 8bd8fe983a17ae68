//! `reopt agent`: a family whose rules come from a file, with a store, a log and metrics.

mod api_server;
mod background;
mod check;
mod config;
pub mod control;
mod log;
mod metrics;
mod pods;
mod server;
mod store;

use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use reopt_controller::Tuning;
use reopt_controller::family::{Containers, Event, EventKind, Family, Host, Settings};
use reopt_process::Signals;
use reopt_profile::Profile;

use self::config::Config;
use self::control::Control;
use self::log::Level;
use self::metrics::Figures;
use self::pods::Pods;
use self::server::Server;
use self::store::Store;
use crate::units::count;

/// The figures are renewed this often. That takes as long again for each so many processes, up to `MOST_METRICS_PERIODS`.
const METRICS_PERIOD: Duration = Duration::from_millis(500);
const PROCESSES_PER_PERIOD: usize = 200;
const MOST_METRICS_PERIODS: usize = 6;

#[derive(clap::Args)]
pub struct Arguments {
    /// The file of rules and limits
    #[arg(long, value_name = "FILE", default_value = "/etc/reopt/agent.toml")]
    config: PathBuf,
    /// Only check the file, and list the processes that each rule matches now
    #[arg(long)]
    check: bool,
}

/// What the family's events go to.
struct Records {
    store: Store,
    figures: Figures,
}

struct Agent<'a> {
    path: &'a Path,
    config: Config,
    tuning: Tuning,
    family: Family,
    records: Records,
    server: Option<Server>,
    control: Control,
    containers: Containers,
    /// From the first rule for pods on.
    pods: Option<Pods>,
    /// It is to restore everything, and has yet to say that it has.
    is_restoring: bool,
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    if arguments.check {
        let containers = Containers::default();
        let config = Config::load(&arguments.config, &containers)?;
        crate::say(format_args!("{} is valid, with {}", arguments.config.display(), count(config.rules.len(), "rule")));
        if config.has_pod_rules() {
            containers.set(pods::list()?);
        }
        return check::list_matches(&config.rules).map(|()| ExitCode::SUCCESS);
    }
    reopt_process::return_large_blocks();
    let signals = Signals::for_service()?;
    let mut agent = match Agent::start(&arguments.config) {
        Ok(agent) => agent,
        Err(error) => {
            log::write(Level::Error, "start_failed", &format!("{error:#}"));
            return Ok(ExitCode::FAILURE);
        }
    };
    let mut metrics_due = Instant::now();
    loop {
        if agent.kill_switch().is_some() != agent.records.figures.is_killed {
            agent.apply();
        }
        agent.pods.iter_mut().for_each(|pods| pods.tell(&mut agent.family));
        agent.family.step(&mut agent.records);
        agent.control.serve(&mut agent.family);
        if agent.is_restoring && agent.family.changed() == 0 {
            agent.is_restoring = false;
            log::write(
                Level::Info,
                "all_restored",
                "every process that the rules or the roster cover runs its own code",
            );
        }
        if Instant::now() >= metrics_due {
            agent.publish();
            let periods = MOST_METRICS_PERIODS.min(1 + agent.family.changed() / PROCESSES_PER_PERIOD);
            metrics_due = Instant::now() + METRICS_PERIOD * periods as u32;
        }
        match signals.wait(&[agent.family.as_fd(), agent.control.as_fd()], agent.family.period()) {
            Some(caught) if caught.is_hangup() => agent.reload(),
            Some(caught) if !caught.obey_stop() => return Ok(leave(&mut agent.family, &mut agent.records)),
            _ => {}
        }
    }
}

impl<'a> Agent<'a> {
    /// One that cannot start first restores what its predecessor left, which nobody would watch.
    fn start(path: &'a Path) -> Result<Self> {
        let name = std::path::absolute(path).with_context(|| path.display().to_string())?;
        let containers = Containers::default();
        let (config, tuning) = (Config::load(path, &containers), reopt_controller::tuning()?);
        let pods = config.as_ref().is_ok_and(Config::has_pod_rules).then(|| Pods::follow(&containers)).transpose();
        // Even with everything off, the rules say which processes a predecessor may have changed.
        let all_rules = |config: &Config| Settings { rules: config.rules.clone(), ..config.settings() };
        let mut settings = config.as_ref().map_or_else(|_| Settings::default(), all_rules);
        settings.options.tuning = tuning;
        let mut family = Family::new(settings)?;
        let resumed = family.resume(&name.to_string_lossy());
        let prepared = config.and_then(|config| {
            resumed?;
            reopt_process::kernel::check()?;
            Ok((
                pods?,
                config.listen.map(Server::start).transpose()?,
                Store::open(&config.store)?,
                Control::open()?,
                config,
            ))
        });
        let (pods, server, store, control, config) =
            prepared.inspect_err(|_| _ = leave(&mut family, &mut |event| log::event(&event)))?;
        let records = Records { store, figures: Figures::default() };
        log::write(Level::Info, "started", &format!("following {}", count(config.rules.len(), "rule")));
        if !family.hears_of_every_exit() {
            let why = "the kernel's process events are not available here, so some crashes can go unnoticed";
            log::write(Level::Warning, "note", why);
        }
        if let Some(why) = crate::store::distrust(&records.store.files) {
            log::write(Level::Warning, "note", &why);
        }
        let mut agent =
            Self { path, config, tuning, family, records, server, control, containers, pods, is_restoring: false };
        agent.apply();
        Ok(agent)
    }

    fn apply(&mut self) {
        let found = self.kill_switch().cloned();
        let was_killed = std::mem::replace(&mut self.records.figures.is_killed, found.is_some());
        let mut settings: Settings = self.config.settings();
        (settings.options.tuning, settings.options.store) = (self.tuning, Some(self.records.store.files.clone()));
        settings.is_killed = self.records.figures.is_killed;
        if settings.is_killed {
            settings.rules.clear();
        }
        self.is_restoring = self.records.figures.is_killed || self.config.is_off;
        self.family.configure(settings, &mut self.records);
        self.publish();
        match found {
            Some(path) if !was_killed => {
                log::write(
                    Level::Warning,
                    "kill_switch_on",
                    &format!("{} exists: restoring everything", path.display()),
                );
            }
            None if was_killed => {
                let all: Vec<_> = self.config.kill_switches.iter().map(|path| path.to_string_lossy()).collect();
                log::write(Level::Info, "kill_switch_off", &format!("{} does not exist: resuming", all.join(" or ")));
            }
            _ => {}
        }
    }

    /// The first that is on.
    fn kill_switch(&self) -> Option<&PathBuf> {
        self.config.kill_switches.iter().find(|path| path.symlink_metadata().is_ok())
    }

    /// Changes nothing unless all of the new configuration can be had.
    fn reload(&mut self) {
        let prepare = || -> Result<_> {
            let config = Config::load(self.path, &self.containers)?;
            let pods =
                (config.has_pod_rules() && self.pods.is_none()).then(|| Pods::follow(&self.containers)).transpose()?;
            let store = Store::open(&config.store)?;
            let is_moved = config.listen != self.config.listen;
            let server = is_moved.then(|| config.listen.map(Server::start).transpose()).transpose()?;
            Ok((config, store, server, pods))
        };
        let prepared = prepare();
        self.records.figures.is_config_stale = prepared.is_err();
        match prepared {
            Ok((config, store, server, pods)) => {
                self.pods = self.pods.take().or(pods);
                self.server = server.unwrap_or_else(|| self.server.take());
                self.records.store.replace(store);
                self.config = config;
                self.control.reset(&mut self.family);
                self.apply();
                log::write(Level::Info, "reloaded", &format!("following {}", count(self.config.rules.len(), "rule")));
            }
            Err(error) => {
                self.records.figures.errors += 1;
                self.publish();
                log::write(Level::Error, "config_invalid", &format!("{error:#}; keeping the running configuration"));
            }
        }
    }

    fn publish(&mut self) {
        if let Some(server) = &self.server {
            if let Some(pods) = &mut self.pods {
                (self.records.figures.are_pods_stale, self.records.figures.tenants) =
                    (pods.is_stale(), pods.tenants(&self.family));
            }
            server.publish(metrics::render(&self.family.overview(), &self.records.figures, &self.records.store));
        }
    }
}

fn leave(family: &mut Family, host: &mut dyn Host) -> ExitCode {
    match family.leave(host) {
        Ok((processes, _)) => {
            log::write(Level::Info, "stopped", &format!("restored {}", count(processes, "process")));
            ExitCode::SUCCESS
        }
        Err(error) => {
            log::write(Level::Error, "stopped", &error.to_string());
            ExitCode::FAILURE
        }
    }
}

impl Records {
    fn complain(&mut self, outcome: Result<()>) {
        if let Err(error) = outcome {
            self.figures.errors += 1;
            log::write(Level::Error, "store_failed", &format!("{error:#}"));
        }
    }
}

impl Host for Records {
    fn hear(&mut self, event: Event) {
        self.figures.crashes += u64::from(matches!(event.what, EventKind::Crashed(_)));
        self.figures.errors += u64::from(matches!(event.what, EventKind::Failed(_) | EventKind::Dropped(_)));
        let stored = self.store.hear(&event);
        log::event(&event);
        self.complain(stored);
    }

    fn stored_profile(&mut self, build_id: &str) -> Option<Profile> {
        self.store.files.load_profile(build_id).unwrap_or_else(|error| {
            self.complain(Err(error.into()));
            None
        })
    }

    fn is_blocked(&self, build_id: &str) -> bool {
        self.store.is_blocked(build_id)
    }

    fn blocked(&self) -> Vec<String> {
        self.store.blocked().cloned().collect()
    }
}
