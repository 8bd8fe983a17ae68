//! The agent's TOML file. Every mistake in it is reported with its line.

use std::collections::BTreeMap;
use std::io::Read;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use reopt_controller::family::{Containers, Mode, PodCondition, Rule, Settings};
use reopt_controller::{Limits, Options, Selection, Terms};
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};
use toml::Spanned;

use crate::{limits, units};

const VERSION: u64 = 1;
const POD_ADDRESS_VARIABLE: &str = "POD_IP";
const MOST_BYTES: u64 = 1 << 20;

#[derive(Debug)]
pub struct Config {
    pub rules: Vec<Rule>,
    pub is_off: bool,
    /// Any of them is enough.
    pub kill_switches: Vec<PathBuf>,
    pub listen: Option<SocketAddr>,
    pub store: StoreTable,
    limits: LimitsTable,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(rename = "version")]
    _version: u64,
    #[serde(default)]
    mode: Mode,
    #[serde(default, deserialize_with = "paths")]
    kill_switch: Vec<PathBuf>,
    metrics: Option<MetricsTable>,
    #[serde(default)]
    store: StoreTable,
    #[serde(default)]
    limits: LimitsTable,
    #[serde(default, rename = "match")]
    matches: Vec<Spanned<MatchTable>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct MetricsTable {
    #[serde(deserialize_with = "listening_address")]
    listen: SocketAddr,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct StoreTable {
    pub path: Absolute,
    #[serde(deserialize_with = "size")]
    pub max_size: u64,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields, default)]
struct LimitsTable {
    #[serde(deserialize_with = "pause")]
    max_pause: Duration,
    #[serde(deserialize_with = "percentage")]
    max_overhead: f64,
    #[serde(deserialize_with = "size")]
    max_memory: u64,
    max_processes: usize,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct MatchTable {
    name: Option<Pattern>,
    exe: Option<Pattern>,
    cgroup: Option<Pattern>,
    unit: Option<Pattern>,
    namespace: Option<Pattern>,
    container: Option<Pattern>,
    #[serde(default)]
    labels: BTreeMap<String, String>,
    #[serde(default)]
    annotations: BTreeMap<String, String>,
    #[serde(default)]
    children: bool,
    #[serde(default)]
    mode: Mode,
    #[serde(default)]
    include: Vec<Pattern>,
    #[serde(default)]
    exclude: Vec<Pattern>,
    max_pause: Option<Pause>,
    max_overhead: Option<Percentage>,
    max_memory: Option<Size>,
    min_speedup: Option<Speedup>,
}

#[derive(Deserialize)]
struct Pause(#[serde(deserialize_with = "pause")] Duration);

#[derive(Deserialize)]
struct Percentage(#[serde(deserialize_with = "percentage")] f64);

#[derive(Deserialize)]
struct Size(#[serde(deserialize_with = "size")] u64);

#[derive(Deserialize)]
struct Speedup(#[serde(deserialize_with = "speedup")] f64);

impl MatchTable {
    fn into_rule(self, most: Mode, containers: &Containers) -> Rule {
        let texts = |patterns: Vec<Pattern>| patterns.into_iter().map(|pattern| pattern.0).collect();
        let terms = Terms {
            label: String::new(),
            selection: Selection { include: texts(self.include), exclude: texts(self.exclude) },
            pause: self.max_pause.map(|it| it.0),
            overhead: self.max_overhead.map(|it| it.0),
            memory_bytes: self.max_memory.map(|it| it.0),
            least_speedup: self.min_speedup.map(|it| it.0),
        };
        let [name, exe, cgroup, unit] = [self.name, self.exe, self.cgroup, self.unit].map(|given| given.map(|it| it.0));
        let [namespace, container] = [self.namespace, self.container].map(|given| given.map(|it| it.0));
        let (labels, annotations, among) = (self.labels, self.annotations, containers.clone());
        let pod = Some(PodCondition { namespace, container, labels, annotations, among }).filter(|it| !it.is_empty());
        let mut rule = Rule {
            process: None,
            name,
            exe,
            cgroup,
            unit,
            pod,
            children: self.children,
            mode: self.mode.max(most),
            terms,
        };
        if rule.terms != Terms::default() {
            rule.terms.label = rule.to_string();
        }
        rule
    }
}

#[derive(Debug, Deserialize)]
#[serde(try_from = "PathBuf")]
pub struct Absolute(pub PathBuf);

#[derive(Deserialize)]
#[serde(try_from = "String")]
struct Pattern(String);

impl TryFrom<PathBuf> for Absolute {
    type Error = &'static str;

    fn try_from(path: PathBuf) -> Result<Self, Self::Error> {
        if path.is_absolute() { Ok(Self(path)) } else { Err("the path must be absolute") }
    }
}

impl TryFrom<String> for Pattern {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        if text.is_empty() { Err("a condition cannot be empty") } else { Ok(Self(text)) }
    }
}

impl Default for StoreTable {
    fn default() -> Self {
        Self { path: Absolute(reopt_controller::Store::AGENTS.into()), max_size: reopt_controller::Store::DEFAULT_SIZE }
    }
}

impl Default for LimitsTable {
    fn default() -> Self {
        let Limits { pause, overhead, memory_bytes, .. } = Limits::default();
        Self { max_pause: pause, max_overhead: overhead, max_memory: memory_bytes, max_processes: 1000 }
    }
}

/// A quantity is written as on the command line. A bare number needs no quotes.
fn quantity<'de, D: Deserializer<'de>, T>(from: D, parse: fn(&str) -> Result<T, String>) -> Result<T, D::Error> {
    match toml::Value::deserialize(from)? {
        toml::Value::String(text) => parse(&text),
        toml::Value::Integer(number) => parse(&number.to_string()),
        toml::Value::Float(number) => parse(&number.to_string()),
        other => Err(format!("expected a quantity, not {}", other.type_str())),
    }
    .map_err(D::Error::custom)
}

fn size<'de, D: Deserializer<'de>>(from: D) -> Result<u64, D::Error> {
    quantity(from, units::size)
}

fn pause<'de, D: Deserializer<'de>>(from: D) -> Result<Duration, D::Error> {
    quantity(from, limits::pause)
}

fn percentage<'de, D: Deserializer<'de>>(from: D) -> Result<f64, D::Error> {
    quantity(from, units::percentage)
}

fn speedup<'de, D: Deserializer<'de>>(from: D) -> Result<f64, D::Error> {
    quantity(from, |text| {
        let ratio = text.strip_suffix('x').unwrap_or(text).parse().ok().filter(|ratio| (1.0..=10.0).contains(ratio));
        ratio.ok_or_else(|| "expected a ratio from 1 to 10, like 1.05".into())
    })
}

/// One path, or a list.
fn paths<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<PathBuf>, D::Error> {
    let values = match toml::Value::deserialize(from)? {
        toml::Value::Array(values) if values.is_empty() => return Err(D::Error::custom("the list cannot be empty")),
        toml::Value::Array(values) => values,
        one => vec![one],
    };
    let path = |value| Absolute::deserialize(value).map(|it| it.0);
    values.into_iter().map(path).collect::<Result<_, _>>().map_err(|error| D::Error::custom(error.message()))
}

/// Loopback, unless it is asked for as `pod:PORT`.
fn listening_address<'de, D: Deserializer<'de>>(from: D) -> Result<SocketAddr, D::Error> {
    let text = String::deserialize(from)?;
    if let Some(port) = text.strip_prefix("pod:").and_then(|port| port.parse().ok()) {
        let ip = std::env::var(POD_ADDRESS_VARIABLE).ok().and_then(|ip| ip.parse().ok());
        let why =
            || D::Error::custom(format!("{text:?} needs the pod's address in the variable {POD_ADDRESS_VARIABLE}"));
        return ip.map(|ip| SocketAddr::new(ip, port)).ok_or_else(why);
    }
    let address = text.parse().ok().filter(|address: &SocketAddr| address.ip().is_loopback());
    address.ok_or_else(|| {
        D::Error::custom(format!("{text:?} is not a loopback address and port, like 127.0.0.1:19464, nor pod:PORT"))
    })
}

fn read(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)?.take(MOST_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MOST_BYTES, "too large: the file may hold {} MiB", MOST_BYTES >> 20);
    String::from_utf8(bytes).map_err(|_| anyhow!("it is not UTF-8 text"))
}

impl Config {
    /// Its rules for pods look among `containers`.
    pub fn load(path: &Path, containers: &Containers) -> Result<Self> {
        let text = read(path).map_err(|error| anyhow!("{}: {error}", path.display()))?;
        Self::parse(&text, containers).map_err(|(line, why)| anyhow!("{}: line {line}: {why}", path.display()))
    }

    /// Fails with a line's number and what is wrong there.
    fn parse(text: &str, containers: &Containers) -> Result<Self, (usize, String)> {
        #[derive(Deserialize)]
        struct Versioned {
            version: Option<Spanned<u64>>,
        }
        let line = |offset: usize| text.bytes().take(offset).filter(|&byte| byte == b'\n').count() + 1;
        let explain =
            |error: toml::de::Error| (line(error.span().map_or(0, |span| span.start)), error.message().into());
        // First, since another version may have other keys.
        match toml::from_str::<Versioned>(text).map_err(explain)?.version {
            Some(version) if *version.get_ref() == VERSION => {}
            Some(other) => return Err((line(other.span().start), format!("this reopt reads only version {VERSION}"))),
            None => return Err((1, format!("the file must start with `version = {VERSION}`"))),
        }
        let file: File = toml::from_str(text).map_err(explain)?;
        let rule = |table: Spanned<MatchTable>| {
            let (start, rule) = (table.span().start, table.into_inner().into_rule(file.mode, containers));
            let why = || {
                (line(start), "a match needs at least one of name, exe, cgroup, unit, namespace, container, labels and annotations".into())
            };
            Some(rule).filter(Rule::has_condition).ok_or_else(why)
        };
        Ok(Self {
            rules: file.matches.into_iter().map(rule).collect::<Result<_, _>>()?,
            is_off: file.mode == Mode::Off,
            kill_switches: if file.kill_switch.is_empty() {
                vec!["/etc/reopt/disabled".into()]
            } else {
                file.kill_switch
            },
            listen: file.metrics.map(|table| table.listen),
            store: file.store,
            limits: file.limits,
        })
    }

    pub fn has_pod_rules(&self) -> bool {
        self.rules.iter().any(|rule| rule.pod.is_some())
    }

    pub fn settings(&self) -> Settings {
        let LimitsTable { max_pause: pause, max_overhead: overhead, max_memory: memory_bytes, max_processes } =
            self.limits;
        let limits = Limits { pause, overhead, memory_bytes, ..Limits::default() };
        let rules = if self.is_off { Vec::new() } else { self.rules.clone() };
        Settings { rules, options: Options { limits, ..Options::default() }, max_processes, is_killed: false }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Config, (usize, String)> {
        Config::parse(text, &Containers::default())
    }

    #[test]
    fn the_version_1_sample_opens_whole() {
        let config = parse(include_str!("../../samples/v1.agent.toml")).unwrap();
        let Settings { rules, options: Options { limits, .. }, max_processes, .. } = config.settings();
        assert_eq!((limits.pause.as_millis(), limits.overhead, limits.memory_bytes), (2, 0.05, 64 << 20));
        assert_eq!((max_processes, config.store.max_size), (300, 1 << 30));
        assert_eq!((config.kill_switches, config.listen), (vec!["/run/no-reopt".into()], "[::1]:9000".parse().ok()));
        assert_eq!(rules.iter().map(|rule| rule.mode).collect::<Vec<_>>(), [Mode::Off, Mode::Optimize, Mode::Profile]);
        assert_eq!(rules[1], Rule { unit: Some("postgresql".into()), children: true, ..Rule::default() });
    }

    #[test]
    fn a_file_is_read_up_to_its_limit_and_refused_past_it() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let load = |len: u64| {
            std::fs::write(&file, format!("\u{feff}version = 1\r\n{}", "#".repeat(len as usize - 16))).unwrap();
            Config::load(file.path(), &Containers::default())
        };
        assert_eq!(load(MOST_BYTES).unwrap().rules, []);
        for refused in [load(MOST_BYTES + 1), Config::load(Path::new("/dev/zero"), &Containers::default())] {
            assert!(refused.unwrap_err().to_string().ends_with("too large: the file may hold 1 MiB"));
        }
    }

    #[test]
    fn the_packaged_file_matches_nothing() {
        assert_eq!(parse(include_str!("../../../../packaging/agent.toml")).unwrap().rules, []);
    }

    #[test]
    fn no_rule_does_more_than_the_files_mode_allows() {
        let parse = |mode| parse(&format!("version = 1\nmode = '{mode}'\n[[match]]\nname = 'a'\nmode = 'optimize'"));
        assert_eq!(parse("profile").unwrap().settings().rules[0].mode, Mode::Profile);
        assert_eq!(parse("off").unwrap().settings().rules, []);
    }

    #[test]
    fn each_mistake_is_reported_with_its_line() {
        for (text, line, part) in [
            ("mode = 'off'", 1, "version = 1"),
            ("\nversion = 2\nnew_key = 1", 2, "only version 1"),
            ("version = 1\n\nmode = 'fast'", 3, "unknown variant `fast`"),
            ("version = 1\nmode = ", 2, ""),
            ("version = 1\n[[match]]\nname = 'a'\n[[match]]\nnmae = 'b'", 5, "unknown field `nmae`"),
            ("version = 1\n[[match]]\nname = 'a'\n[[match]]\nchildren = true", 4, "at least one of"),
            ("version = 1\n[[match]]\ncgroup = ''", 3, "cannot be empty"),
            ("version = 1\n[metrics]\nlisten = '0.0.0.0:19464'", 3, "not a loopback address"),
            ("version = 1\n[limits]\nmax_memory = '1G'\nmax_overhead = 0.1", 4, "from 1% to 100%"),
            ("version = 1\n[[match]]\nname = 'a'\nmin_speedup = 0.05", 4, "from 1 to 10"),
            ("version = 1\n[[match]]\nname = 'a'\nmax_overhead = 0", 4, "from 1% to 100%"),
            ("version = 1\n[[match]]\nlabels = {}", 2, "at least one of"),
            ("version = 1\n[[match]]\nannotations = { a = true }", 3, "expected a string"),
            ("version = 1\n\nkill_switch = ['/a', 'b']", 3, "absolute"),
            ("version = 1\nkill_switch = []", 2, "cannot be empty"),
            ("version = 1\n[store]\npath = 'store'", 3, "absolute"),
        ] {
            let (found, why) = parse(text).unwrap_err();
            assert!(found == line && why.contains(part), "{text:?}: line {found}: {why}");
        }
    }
}
