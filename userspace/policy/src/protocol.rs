//! What the policy hears, and what it answers.

use std::time::Duration;

use crate::estimate::Speedup;

/// Shared by all of a build's members, so that going through a thousand of them reads one text.
pub type BuildKey = std::sync::Arc<str>;
pub type Pid = i32;
/// Since the engine began.
pub type Time = Duration;

/// From doing most to doing least.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    #[default]
    Optimize,
    /// Count, and install nothing.
    Profile,
    /// Leave alone, and restore what was changed.
    Off,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// The one process is its build's pilot for good, and is followed from phase to phase.
    Process,
    /// A pilot serves for one round and its trial. Then it gets its build's code like any other member.
    Family,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Settings {
    pub scope: Scope,
    /// The user has given the profile, so nothing is counted.
    pub has_given_profile: bool,
    /// A lone process is left after its first trial, and keeps code that has passed it. A family's trials come as soon as
    /// they can, but it is left by `Event::Leave` alone.
    pub keeps_at_once: bool,
    /// No more are changed, though they may fork.
    pub max_processes: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// Time has passed. Only this and `Done` start jobs.
    Tick,
    /// Also gives the processes that were refused another chance.
    Configured(Settings),
    /// Before the first process that runs the build with this ID.
    BuildFound {
        build: BuildKey,
        has_profile: bool,
    },
    /// A member has crashed, or the user has said that it may be optimized again.
    Blocked {
        build: BuildKey,
        is_blocked: bool,
    },
    /// Forgets a build, unless it has members or is backed off.
    BuildUnused {
        build: BuildKey,
    },
    /// Its figures are of processes that have all ended.
    Restarted {
        build: BuildKey,
    },
    Found {
        pid: Pid,
        build: BuildKey,
        mode: Mode,
        age: Duration,
    },
    ModeChanged {
        pid: Pid,
        mode: Mode,
    },
    /// `load` is the share of a CPU that it has used lately. It takes in that of its forks, if it `works_in_forks`: in
    /// many that end too soon to be members.
    Measured {
        pid: Pid,
        load: f64,
        works_in_forks: bool,
        is_parent: bool,
    },
    LibrariesChanged {
        pid: Pid,
    },
    /// Its job has a CPU or waits for one, so it is not the process that holds the job up.
    Computing {
        pid: Pid,
    },
    /// It has ended, runs another program, or is of no more interest. It has no job and is no pilot.
    Gone {
        pid: Pid,
    },
    Done {
        pid: Pid,
        result: Result<Outcome, Failure>,
    },
    /// Restore everything, or finish giving the members the code that has passed a trial, and `keep` it.
    Leave {
        keep: bool,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    /// The process has no other job. Each is answered by `Done`.
    Start(Pid, Job),
    /// Ends the process's job early, and every later wait of its pilot.
    Cancel(Pid),
    Announce(Pid, Notice),
    /// Its code has lost a trial.
    DropProfile {
        build: BuildKey,
    },
}

/// Where a pilot's counts come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Counting,
    Profile,
}

/// How long a trial may take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rigour {
    Full,
    /// With no rests, and no more windows than show a gain. For a pilot whose siblings wait for the verdict.
    Awaited,
    /// A few windows, which are enough to show a clear gain or loss. For code that is about to be improved on.
    Rough,
    /// One series. No later trial can put it right, so code that looks slower loses.
    Final,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Job {
    /// Makes a process a pilot, after removing its build's code if it has that. The jobs up to `Release` are
    /// a pilot's.
    Attach(Source),
    /// Finds the hot code. Optimized code stays in use through a round.
    Sample,
    /// Unless it `is_thorough`, the first rounds on a load are short, so that their gain pays for the later ones.
    Count {
        is_thorough: bool,
    },
    /// Optimizes and installs.
    Build(Source),
    /// Makes a profile of the counts, and installs nothing.
    Publish,
    /// Puts the code of an earlier round back in use.
    Resume,
    /// Until the time is up or, if it `adapts`, until the program has moved on.
    Watch {
        time: Option<Duration>,
        adapts: bool,
    },
    Trial {
        rigour: Rigour,
        adapts: bool,
    },
    /// Takes the optimized code out of use, and waits.
    RollBack(Option<Duration>),
    Wait(Duration),
    /// Restores the process, or leaves its optimized code in use.
    Release {
        keep: bool,
    },

    /// Takes charge of the code that it was forked with, if that is its build's latest.
    Adopt,
    /// Replaces whatever it has with its build's code.
    Install,
    /// Removes whatever any controller has left in it.
    Restore,
    /// Samples it for a moment, to see how well its code serves it.
    Inspect,
    /// Catches up with a library that it has loaded. Fails if it may no longer have the code that it has.
    Recheck,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome {
    /// From a job that has no more to say.
    Finished,
    /// `is_new` code is in use, and the build has `learned` a new profile. If it `is_partial`, more counting would pay.
    Built {
        has_code: bool,
        is_new: bool,
        learned: bool,
        is_partial: bool,
    },
    MovedOn,
    /// The load is much the same, but runs code that has no copy.
    Strayed,
    Tried(Verdict),
    Adopted(bool),
    /// `None` if it did too little to tell.
    Inspected(Option<Service>),
}

/// How well a member's code covers what it runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Service {
    Good,
    /// More counting would pay.
    Patchy,
    /// It is on another load.
    Poor,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    /// No loss beyond doubt.
    Stands(Speedup),
    Loses(Speedup),
    /// The program worked, but there was too little to go by.
    Unmeasured,
    /// It did next to no work, so no trial began.
    Idle,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    Gone,
    Cancelled,
    /// Nothing runs in it, and no thread can be borrowed.
    Asleep,
    /// Its libraries are coming or going.
    Loading,
    /// The same job may succeed later.
    Passing,
    MemoryCap,
    Lasting,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Notice {
    NewPhase,
    Measured(Speedup),
    /// The code is taken out as if it had lost.
    Unmeasured,
    RolledBack {
        speedup: Speedup,
        retry_after: Option<Duration>,
    },
    /// Only parents get the code, since copies of their own may not pay for so many running processes.
    Crowded,
    /// This and the rest are about the error with which the last job failed. The round starts again.
    Restarting,
    /// The code that there is stays, and there will be no more rounds.
    Capped,
    /// It will be tried again.
    Failed,
    /// It is left alone for good.
    Refused,
}
