//! Samples stacks on a thread of its own, and walks them by their unwind tables.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use reopt_image::{Frame, RETURN_ADDRESS, RSP, Registers};
use reopt_process::{Backing, Process, ProcessError, StackSample, StackSampler};
use reopt_profile::{Function, Kind, Location, Profile};
use rustc_hash::FxHashMap;

use super::builder::ProfileBuilder;
use crate::error::Result;
use crate::patching::modules::Modules;
use crate::patching::origins::Origins;

const DRAIN_EVERY: Duration = Duration::from_millis(15);
const LOOK_FOR_LIBRARIES_EVERY: Duration = Duration::from_millis(500);

pub(super) struct Stacks {
    stop: Arc<AtomicBool>,
    thread: JoinHandle<Option<Profile>>,
}

impl Stacks {
    pub fn start(pid: i32, frequency: u64, origins: Origins) -> Result<Self> {
        let (stop, (started, outcome)) = (Arc::new(AtomicBool::new(false)), mpsc::channel());
        let stopped = stop.clone();
        let thread = thread::spawn(move || {
            let (walker, result) = match Walker::new(pid, frequency, origins) {
                Ok(walker) => (Some(walker), Ok(())),
                Err(error) => (None, Err(error)),
            };
            started.send(result).ok()?;
            Some(walker?.run(&stopped))
        });
        outcome.recv().unwrap_or(Err(ProcessError::Gone.into())).map(|()| Self { stop, thread })
    }

    pub fn stop(&self) {
        self.stop.store(true, Ordering::Relaxed);
    }

    /// The stacks, and the functions that they pass through.
    pub fn finish(self) -> Profile {
        self.stop();
        self.thread.join().ok().flatten().unwrap_or_else(|| Profile::new(Kind::Sampled))
    }
}

struct Walker {
    process: Process,
    sampler: StackSampler,
    modules: Modules,
    origins: Origins,
    builder: ProfileBuilder,
    /// By module and function.
    frames: FxHashMap<(usize, u64), Option<Frame>>,
    vdso: Vec<Range<u64>>,
    refreshed: Instant,
}

impl Walker {
    fn new(pid: i32, frequency: u64, origins: Origins) -> Result<Self> {
        let (process, mut modules, mut builder) =
            (Process::open(pid)?, Modules::default(), ProfileBuilder::new(Kind::Sampled));
        modules.refresh(&process)?;
        builder.meet(&modules);
        let vdso = process.mappings()?.into_iter().filter(|m| m.backing == Backing::Kernel).map(|m| m.range).collect();
        let sampler = StackSampler::start(&process, frequency)?;
        builder.profile.sample_period = Some(Duration::from_nanos(1_000_000_000 / sampler.frequency().max(1)));
        Ok(Self {
            process,
            sampler,
            modules,
            origins,
            builder,
            frames: FxHashMap::default(),
            vdso,
            refreshed: Instant::now(),
        })
    }

    fn run(mut self, stop: &AtomicBool) -> Profile {
        loop {
            let is_last = stop.load(Ordering::Relaxed);
            let samples = self.sampler.drain();
            let is_new = |sample: &StackSample| {
                let at = sample.registers[usize::from(RETURN_ADDRESS)];
                self.modules.at(at).is_none() && self.origins.origin(at, false).is_none()
            };
            let patience = LOOK_FOR_LIBRARIES_EVERY / if samples.iter().any(is_new) { 10 } else { 1 };
            // Once the target has gone, the modules that we know are all that there is to know.
            if self.refreshed.elapsed() > patience && self.modules.refresh(&self.process).is_ok() {
                self.builder.meet(&self.modules);
                self.refreshed = Instant::now();
            }
            for sample in samples {
                let stack = self.walk(&sample);
                self.builder.profile.add_stack(&stack, 1);
            }
            if is_last {
                return self.builder.profile;
            }
            thread::sleep(DRAIN_EVERY);
        }
    }

    fn walk(&mut self, sample: &StackSample) -> Vec<Location> {
        let top = sample.registers[usize::from(RSP)];
        let read =
            |at: u64| Some(u64::from_le_bytes(*sample.stack.get(at.checked_sub(top)? as usize..)?.first_chunk()?));
        let (mut registers, mut is_return, mut stack) = (Registers::new(sample.registers), false, Vec::new());
        for _ in 0..Profile::MAX_DEPTH {
            let Some(ip) = registers.get(RETURN_ADDRESS).filter(|ip| *ip != 0) else { break };
            let at = ip - u64::from(is_return);
            let origin = self.origins.origin(ip, std::mem::replace(&mut is_return, true));
            let caller = if let Some(origin) = origin {
                stack.extend(origin.original.and_then(|original| self.locate(original)));
                registers.set(RSP, registers.get(RSP).map(|sp| sp.wrapping_add(origin.depth)));
                registers.caller(&origin.row, &read)
            } else if let Some(location) = self.locate(at) {
                stack.push(location);
                let Some(frame) = self.frame(at) else { break };
                // A signal interrupts an instruction; it makes no call.
                is_return = !frame.is_signal_trampoline;
                registers.caller(frame.row_at(at), &read)
            } else {
                let name = if self.vdso.iter().any(|range| range.contains(&at)) { "[vdso]" } else { "[unknown]" };
                stack.push(self.builder.profile.add_module("", name).at(0));
                registers.caller_by_frame_pointer(&read)
            };
            let Some(caller) = caller.filter(|caller| caller.get(RSP) > registers.get(RSP)) else { break };
            registers = caller;
        }
        stack
    }

    /// Also notes the function there, which gives a stripped file's samples their names.
    fn locate(&mut self, at: u64) -> Option<Location> {
        let (module, location) = (self.modules.at(at)?, self.builder.locate(at)?);
        let recorded = &mut self.builder.profile[location.module];
        if recorded.function_at(location.address).is_none()
            && let Some(range) = module.image.function_at(module.svma(at))
        {
            recorded.add_function(range.start.0, Function::unknown(range.end.0, "only sampled"));
        }
        Some(location)
    }

    fn frame(&mut self, at: u64) -> Option<&Frame> {
        let module = self.modules.at(at)?;
        let frame = self.frames.entry((module.id, module.function_at(at)?.start));
        frame.or_insert_with(|| module.image.frame(module.svma(at), module.bias).ok()).as_ref()
    }
}
