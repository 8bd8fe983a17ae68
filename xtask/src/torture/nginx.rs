//! An nginx worker filtering and compressing a page, while reloads keep replacing it. Every response must be the same.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::mpsc::{self, Sender, TryRecvError};
use std::thread::{self, JoinHandle};
use std::time::Instant;

use anyhow::{Context, Result, anyhow, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use xshell::{Shell, cmd};

use super::{Starter, Workload};
use crate::job::{Job, PATIENCE};
use crate::packages;

const CONFIGURATION: &str = "daemon off; pid nginx.pid; error_log stderr warn; events {}
http {
    access_log off;
    client_body_temp_path tmp; proxy_temp_path tmp; fastcgi_temp_path tmp; uwsgi_temp_path tmp; scgi_temp_path tmp;
    server {
        listen unix:SOCKET; root .;
        rewrite ^/pages/([a-z]+)$ /$1.html;
        ssi on; gzip on; gzip_http_version 1.0; sub_filter row line; sub_filter_once off;
    }
}";
const VISITS_PER_RELOAD: u32 = 8;
const REQUEST: &[u8] = b"GET /pages/index?name=torture HTTP/1.0\r\nAccept-Encoding: gzip\r\n\r\n";

pub fn prepare(sh: &Shell) -> Result<Starter<'_>> {
    let program = packages::unpack_program(sh, "nginx")?.join("usr/sbin/nginx");
    Ok(Box::new(move |dir, seed| Ok(Box::new(Nginx::start(sh, &program, dir, seed)?))))
}

struct Nginx {
    /// Tells the client when to reload the server. Dropping it stops the client.
    reloads: Sender<Instant>,
    random: fastrand::Rng,
    last_visit: Instant,
    client: JoinHandle<Result<()>>,
    server: Job,
}

impl Nginx {
    fn start(sh: &Shell, program: &Path, dir: &Path, seed: u64) -> Result<Self> {
        let (socket, mut random) = (dir.join("socket"), fastrand::Rng::with_seed(seed));
        fs::write(dir.join("nginx.conf"), CONFIGURATION.replace("SOCKET", &socket.to_string_lossy()))?;
        let row = |_| format!("<p>row {} for <!--# echo var=\"arg_name\" --></p>\n", random.u32(..));
        fs::write(dir.join("index.html"), (0..100).map(row).collect::<String>())?;
        let command = cmd!(sh, "{program} -e stderr -p {dir} -c {dir}/nginx.conf");
        let mut server = Job::start(&mut command.into(), &dir.join("server.log"), Signal::SIGTERM)?;
        let expected = server.wait_for("it serves", |_| fetch(&socket).ok())?;
        let (master, (reloads, orders)) = (Pid::from_raw(server.pid() as i32), mpsc::channel::<Instant>());
        let client = thread::spawn(move || {
            let mut reload_at = None;
            loop {
                let order = orders.try_recv();
                ensure!(fetch(&socket)? == expected, "a response has changed");
                if order == Err(TryRecvError::Disconnected) {
                    return Ok(());
                }
                reload_at = reload_at.or(order.ok());
                if reload_at.take_if(|at| *at <= Instant::now()).is_some() {
                    kill(master, Signal::SIGHUP)?;
                }
            }
        });
        Ok(Self { reloads, random, last_visit: Instant::now(), client, server })
    }
}

/// The body of the page.
fn fetch(socket: &Path) -> Result<Vec<u8>> {
    let (mut stream, mut response) = (UnixStream::connect(socket)?, Vec::new());
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.write_all(REQUEST)?;
    stream.read_to_end(&mut response)?;
    ensure!(response.starts_with(b"HTTP/1.1 200"), "a request has failed: {}", String::from_utf8_lossy(&response));
    let head = response.windows(4).position(|bytes| bytes == b"\r\n\r\n").context("a response is cut short")?;
    Ok(response.split_off(head))
}

impl Workload for Nginx {
    fn target(&mut self) -> Result<u32> {
        ensure!(!self.client.is_finished(), "the client has given up");
        let visit = std::mem::replace(&mut self.last_visit, Instant::now()).elapsed();
        if self.random.u32(..VISITS_PER_RELOAD) == 0 {
            self.reloads.send(Instant::now() + visit.mul_f64(self.random.f64()))?;
        }
        let workers = format!("/proc/{0}/task/{0}/children", self.server.pid());
        let newest = |_: &Job| fs::read_to_string(&workers).ok()?.split_whitespace().last()?.parse().ok();
        self.server.wait_for("it has a worker", newest)
    }

    fn replaces_targets(&self) -> bool {
        true
    }

    fn finish(self: Box<Self>) -> Result<()> {
        let Self { reloads, client, mut server, .. } = *self;
        drop(reloads);
        let outcome = client.join().map_err(|_| anyhow!("the client has panicked"))?;
        server.ensure_log_lacks(&["[error]", "[crit]", "[alert]", "[emerg]"])?;
        outcome?;
        // It waits for every worker, so one that hangs shows here.
        server.signal(Signal::SIGQUIT)?;
        server.wait_for_success()
    }
}
