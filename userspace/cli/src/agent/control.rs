//! The socket on which an agent is asked to let go of processes, so that `detach` and `record` can work on them.
//!
//! It lies in the state folder, which only the agent's user can enter. A request is one line of JSON. The agent says at once
//! how many of its processes it holds, and sends a line break when those run their own code.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use reopt_controller::family::Family;
use reopt_process::Facts;
use serde::{Deserialize, Serialize};

const EXTENSION: &str = "agent";
const MOST_BYTES: u64 = 1 << 20;
const TIME_TO_ASK: Duration = Duration::from_millis(200);
/// An agent that is stopped must not hold up work on processes that it is not known to have.
const TIME_TO_COUNT: Duration = Duration::from_secs(2);
const TIME_TO_ANSWER: Duration = Duration::from_secs(60);

#[derive(Serialize, Deserialize)]
struct Request {
    /// By ID and start time.
    processes: Vec<(i32, u64)>,
    /// Until the next reload. Otherwise it holds for as long as the connection does.
    is_lasting: bool,
}

struct Client {
    stream: UnixStream,
    request: Request,
    is_answered: bool,
}

pub struct Control {
    path: PathBuf,
    listener: UnixListener,
    clients: Vec<Client>,
    detached: Vec<(i32, u64)>,
}

impl Control {
    pub fn open() -> Result<Self> {
        let path = reopt_controller::state_folder()?.join(format!("{}.{EXTENSION}", std::process::id()));
        let is_dead =
            |it: &PathBuf| UnixStream::connect(it).is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused);
        // An agent that was killed has left its own.
        sockets().into_iter().filter(is_dead).for_each(|dead| _ = std::fs::remove_file(dead));
        let listen = || {
            let listener = UnixListener::bind(&path)?;
            std::fs::set_permissions(&path, std::fs::Permissions::from_mode(0o600))?;
            listener.set_nonblocking(true).map(|()| listener)
        };
        let listener = listen().with_context(|| path.display().to_string())?;
        Ok(Self { path, listener, clients: Vec::new(), detached: Vec::new() })
    }

    /// Takes in new requests, answers those that are met, and ends those whose clients have gone.
    pub fn serve(&mut self, family: &mut Family) {
        for client in self.clients.iter_mut().filter(|client| !client.is_answered) {
            client.is_answered = client.request.processes.iter().all(|&(pid, _)| !family.holds(pid));
            // A client that has gone needs no answer.
            let _ = client.is_answered.then(|| client.stream.write_all(b"\n"));
        }
        let before = self.clients.len();
        self.clients
            .retain_mut(|it| it.stream.read(&mut [0]).is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock));
        let mut has_changed = self.clients.len() < before;
        while let Ok((mut stream, _)) = self.listener.accept() {
            let Ok(request) = read_request(&stream) else { continue };
            let held = request.processes.iter().filter(|&&(pid, _)| family.holds(pid)).count();
            let _ = stream.write_all(&held.to_le_bytes());
            self.detached.extend(request.processes.iter().filter(|_| request.is_lasting));
            self.clients.push(Client { stream, request, is_answered: false });
            has_changed = true;
        }
        if has_changed {
            self.detached.retain(|&(pid, start)| Facts::of(pid).is_some_and(|facts| facts.start_ticks == start));
            self.apply(family);
        }
    }

    /// Takes back the processes that have been detached.
    pub fn reset(&mut self, family: &mut Family) {
        self.detached.clear();
        self.apply(family);
    }

    fn apply(&self, family: &mut Family) {
        family.exempt(self.clients.iter().flat_map(|client| &client.request.processes).chain(&self.detached).copied());
    }
}

fn read_request(stream: &UnixStream) -> io::Result<Request> {
    let mut line = String::new();
    stream.set_read_timeout(Some(TIME_TO_ASK))?;
    BufReader::new(stream.take(MOST_BYTES)).read_line(&mut line)?;
    stream.set_nonblocking(true)?;
    Ok(serde_json::from_str(&line)?)
}

/// Readable when there is a new request.
impl AsFd for Control {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.listener.as_fd()
    }
}

impl Drop for Control {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.path);
    }
}

/// No agent works on some processes for as long as this is kept.
pub struct Lease {
    agents: Vec<UnixStream>,
    /// How many of them an agent had been working on.
    pub taken: usize,
}

fn sockets() -> Vec<PathBuf> {
    let entries = reopt_controller::state_folder().ok().and_then(|folder| folder.read_dir().ok());
    let paths = entries.into_iter().flatten().flatten().map(|entry| entry.path());
    paths.filter(|path| path.extension() == Some(EXTENSION.as_ref())).collect()
}

/// Has each of this user's agents restore the processes, and leave them alone. If `is_lasting`, that holds until its reload.
pub fn lease(processes: impl FnOnce() -> Vec<Facts>, is_lasting: bool) -> Result<Lease> {
    let (paths, mut lease) = (sockets(), Lease { agents: Vec::new(), taken: 0 });
    let processes = if paths.is_empty() { Vec::new() } else { processes() };
    let controller = |facts: &Facts| Some(reopt_controller::status::of(facts.pid).ok()??.controller?.pid.to_string());
    let controllers: Vec<String> = processes.iter().filter_map(controller).collect();
    let request = Request { processes: processes.iter().map(|it| (it.pid, it.start_ticks)).collect(), is_lasting };
    let line = serde_json::to_string(&request)? + "\n";
    for path in paths {
        let is_controller = controllers.iter().any(|pid| path.file_stem() == Some(pid.as_ref()));
        let ask = |mut stream: UnixStream| {
            stream.set_write_timeout(Some(TIME_TO_ASK))?;
            stream.set_read_timeout(Some(if is_controller { TIME_TO_ANSWER } else { TIME_TO_COUNT }))?;
            stream.write_all(line.as_bytes()).map(|()| stream)
        };
        let Ok(mut stream) = UnixStream::connect(&path).and_then(ask) else { continue };
        let mut count = 0usize.to_le_bytes();
        let counted = stream.read_exact(&mut count).and_then(|()| stream.set_read_timeout(Some(TIME_TO_ANSWER)));
        let held = if counted.is_ok() { usize::from_le_bytes(count) } else { 0 };
        let answered = if held > 0 { stream.read_exact(&mut [0]) } else { counted };
        let is_late = answered.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock);
        ensure!(
            !is_late || (held == 0 && !is_controller),
            "the agent has not let go within {TIME_TO_ANSWER:?}: see its log"
        );
        lease.taken += held;
        lease.agents.push(stream);
    }
    Ok(lease)
}
