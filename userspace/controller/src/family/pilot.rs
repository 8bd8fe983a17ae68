//! A pilot is one member that gets the full attention of `attach`, on a thread of its own, for the benefit of all that
//! run its build.

use std::sync::mpsc::{Receiver, channel};
use std::thread::JoinHandle;
use std::time::Instant;

use reopt_process::{Events, ProcessError, Quitter};
use reopt_profile::Profile;

use crate::attach::{self, Errand};
use crate::{Options, Progress, Result, Summary};

pub(super) enum News {
    Progress(Progress),
    Counted(Box<Profile>),
}

pub(super) struct Pilot {
    pub pid: i32,
    pub build: String,
    /// When the process last used a CPU.
    pub last_busy: Instant,
    pub errand: Errand,
    /// It has counted or installed something.
    pub has_result: bool,
    news: Receiver<News>,
    quitter: Option<Quitter>,
    thread: JoinHandle<Result<Summary>>,
}

impl Pilot {
    /// The process is restored before the thread ends.
    pub fn start(pid: i32, build: String, options: Options, errand: Errand) -> Result<Self> {
        let ((events, quitter), (sender, news)) = (Events::on_request()?, channel());
        let options = Options { duration: None, keep: false, wait: true, ..options };
        let work = move || {
            // Nobody listens once the family is leaving.
            let report = &mut |progress| _ = sender.send(News::Progress(progress));
            let share = &mut |profile: &Profile| _ = sender.send(News::Counted(Box::new(profile.clone())));
            attach::run(pid, &options, events, errand, report, share)
        };
        let thread = std::thread::Builder::new().name("pilot".into()).spawn(work);
        let thread =
            thread.map_err(|error| ProcessError::System { action: "starting a thread", source: error.into() })?;
        Ok(Self {
            pid,
            build,
            last_busy: Instant::now(),
            errand,
            has_result: false,
            news,
            quitter: Some(quitter),
            thread,
        })
    }

    pub fn news(&self) -> Vec<News> {
        self.news.try_iter().collect()
    }

    pub fn recall(&mut self) {
        self.quitter = None;
    }

    pub fn has_finished(&self) -> bool {
        self.thread.is_finished()
    }

    /// Waits for its end. A bug in one pilot must not keep the family from being restored.
    pub fn finish(self) -> Result<Summary> {
        self.thread.join().unwrap_or(Err(crate::Error::PilotPanicked))
    }
}
