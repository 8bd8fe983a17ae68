//! The cheap ways to notice a change in a process, which a family relies on instead of looking at each of its members.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};

use nix::sys::ptrace;
use nix::unistd::Pid;
use reopt_process::{Facts, LifeEvent, LifeEvents, Process};

struct Python(Child);

impl Python {
    fn start() -> Self {
        let serve = "import sys\nfor line in sys.stdin: exec(line); print(flush=True)";
        let child = Command::new("python3").args(["-c", serve]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut python = Self(child.unwrap());
        python.run("pass");
        python
    }

    fn run(&mut self, line: &str) {
        writeln!(self.0.stdin.as_mut().unwrap(), "{line}").unwrap();
        assert_eq!(BufReader::new(self.0.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap(), 1);
    }

    fn pid(&self) -> i32 {
        self.0.id() as i32
    }
}

impl Drop for Python {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).unwrap();
    }
}

#[test]
fn a_new_name_and_a_tracer_of_any_thread_are_heard_of() {
    let mut python = Python::start();
    python.run("import threading; threading.Thread(target=threading.Event().wait).start()");
    let (pid, threads) = (python.pid(), Process::open(python.pid()).unwrap().threads().unwrap());
    assert_eq!(threads.iter().map(|&id| Facts::of(id).unwrap().is_thread).collect::<Vec<_>>(), [false, true]);
    let (all, tracers) = (LifeEvents::subscribe().unwrap(), LifeEvents::subscribe().unwrap().only_tracers());
    python.run("with open('/proc/self/comm', 'w') as name: name.write('other')");
    assert!(all.drain().contains(&LifeEvent::Renamed(pid)));
    assert!(!tracers.drain().contains(&LifeEvent::Traced(pid)));
    // The tracer's end lets go of it.
    std::thread::spawn(move || ptrace::seize(Pid::from_raw(threads[1]), ptrace::Options::empty()))
        .join()
        .unwrap()
        .unwrap();
    assert!(tracers.drain().contains(&LifeEvent::Traced(pid)));
}

#[test]
fn the_size_without_data_changes_with_the_code_and_not_with_the_heap() {
    let mut python = Python::start();
    let process = Process::open(python.pid()).unwrap();
    let sizes = || (process.size_without_data().unwrap(), process.code_size().unwrap());
    let before = sizes();
    python.run("kept = bytearray(50 << 20)");
    assert_eq!(sizes(), before);
    python.run("import ctypes");
    let loaded = sizes();
    assert!(loaded.0 > before.0 && loaded.1 > before.1, "{before:?} {loaded:?}");
}
