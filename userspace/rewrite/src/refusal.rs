//! Every reason for leaving code alone, as users read it.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, thiserror::Error, Serialize, Deserialize)]
pub enum Refusal {
    #[error("not in a mapped file (generated code, or the vDSO)")]
    NotInFile,
    #[error("the program has moved it from its file onto anonymous or huge pages")]
    Remapped,
    #[error("in writable or shared memory")]
    Writable,
    #[error("its file cannot be read as x86-64 ELF")]
    UnreadableFile,
    #[error("the loader rewrites its file's code")]
    TextRelocations,
    #[error("its runtime looks up its own program counters")]
    ManagedRuntime,
    #[error("its file hashes its own code (FIPS)")]
    SelfHashing,
    #[error("its file takes the bounds of its own code, and may read it")]
    SelfReading,
    #[error("its file is built to patch its own code")]
    SelfPatching,
    #[error("the program has made some of its file's code or constants writable")]
    Rewritten,
    #[error("its file changes the protection of memory by a system call that cannot be watched")]
    Unwatched,
    #[error("it makes a system call that is watched for changes to code or to signal handlers")]
    Watched,
    #[error("left out by --include or --exclude")]
    Excluded,
    #[error("part of the dynamic loader")]
    Loader,
    #[error("no unwind entry says where the function is")]
    NoUnwindEntry,
    #[error("a linker stub; its callers are bound past it")]
    LinkerStub,
    #[error("its unwind data cannot be moved")]
    UnwindData,
    #[error("its exceptions are handled by a personality routine that is untested with copies")]
    Personality,

    #[error("larger than 16 MB")]
    TooLarge,
    #[error("its bytes differ from the file (a breakpoint or another tool's patch)")]
    Modified,
    #[error("may hold data, so a saved profile is not trusted with it")]
    MayHoldData,
    #[error("makes a system call on every path")]
    SystemCall,
    #[error("switches stacks")]
    SwitchesStack,
    #[error("reads its own return address")]
    LooksAtCaller,
    #[error("a first-level trigger; copies omit the calls to it")]
    Trigger,
    #[error("holds a restartable sequence")]
    RestartableSequence,
    #[error("has an instruction that cannot be moved")]
    Instruction,
    #[error("makes calls, and only call-free code is copied in this process")]
    MakesCalls,
    #[error("no free address space within reach")]
    NoRoom,
    #[error("its module was not chosen")]
    NotChosen,
    #[error("its copy failed the independent check, which is a bug in reopt")]
    FailedCheck,
}
