//! Loading another user's or another container's program, with no more rights than loading takes.
//!
//! The loader runs a little of the program's own code, such as its choosers of functions. That must not get out of the
//! sandbox that the program is usually in.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use nix::unistd::{Gid, Uid, chdir, chroot, setgid, setgroups, setuid};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule, TargetArch,
};

/// It is ended after so many seconds, since it could wait for ever.
const LIFE: u32 = 1800;
/// What loaders call, and what we have a process call. None reaches beyond the process, which has no file to
/// write to. A failed `execve` must be reported, or we wait for ever.
const ALLOWED: [i64; 30] = {
    use libc::*;
    [
        SYS_access,
        SYS_arch_prctl,
        SYS_brk,
        SYS_close,
        SYS_execve,
        SYS_exit_group,
        SYS_faccessat,
        SYS_fstat,
        SYS_futex,
        SYS_getcwd,
        SYS_getrandom,
        SYS_memfd_create,
        SYS_mmap,
        SYS_mprotect,
        SYS_mremap,
        SYS_munmap,
        SYS_newfstatat,
        SYS_pread64,
        SYS_read,
        SYS_readlink,
        SYS_readlinkat,
        SYS_recvmsg,
        SYS_restart_syscall,
        SYS_rseq,
        SYS_set_robust_list,
        SYS_set_tid_address,
        SYS_socketpair,
        SYS_stat,
        SYS_uname,
        SYS_write,
    ]
};

fn filter() -> Result<BpfProgram, seccompiler::BackendError> {
    let only = |argument, test, value| {
        SeccompRule::new(vec![SeccompCondition::new(argument, SeccompCmpArgLen::Dword, test, value)?])
    };
    let changing = (libc::O_ACCMODE | libc::O_CREAT | libc::O_TRUNC) as u64;
    let reads = |argument| only(argument, SeccompCmpOp::MaskedEq(changing), 0).map(|rule| vec![rule]);
    let advice = [libc::MADV_DONTNEED, libc::MADV_HUGEPAGE].map(|it| only(2, SeccompCmpOp::Eq, it as u64));
    let mut rules: BTreeMap<i64, Vec<SeccompRule>> = ALLOWED.map(|number| (number, Vec::new())).into();
    rules.extend([
        (libc::SYS_open, reads(1)?),
        (libc::SYS_openat, reads(2)?),
        (libc::SYS_madvise, advice.into_iter().collect::<Result<_, _>>()?),
        (libc::SYS_sendto, vec![only(5, SeccompCmpOp::Eq, 0)?]),
        (libc::SYS_fcntl, vec![only(1, SeccompCmpOp::Eq, libc::F_SETFD as u64)?]),
        (libc::SYS_ptrace, vec![only(0, SeccompCmpOp::Eq, libc::PTRACE_TRACEME.into())?]),
        (libc::SYS_rt_sigprocmask, vec![only(0, SeccompCmpOp::Eq, libc::SIG_SETMASK as u64)?]),
    ]);
    SeccompFilter::new(rules, SeccompAction::Errno(libc::ENOSYS as u32), SeccompAction::Allow, TargetArch::x86_64)?
        .try_into()
}

/// Has `command` run under `root`, as `user` and `group`. It can read files and change its own memory. This takes root.
pub fn confine(command: &mut Command, root: &Path, user: u32, group: u32) -> io::Result<()> {
    let (root, filter) = (CString::new(root.as_os_str().as_bytes())?, filter().map_err(io::Error::other)?);
    // SAFETY: between fork and exec the closure only makes system calls, and allocates nothing.
    unsafe {
        command.pre_exec(move || {
            chroot(root.as_c_str()).and_then(|()| chdir(c"/")).and_then(|()| setgroups(&[]))?;
            setgid(Gid::from_raw(group)).and_then(|()| setuid(Uid::from_raw(user)))?;
            libc::alarm(LIFE);
            seccompiler::apply_filter(&filter).map_err(|_| io::Error::last_os_error())
        });
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_program_that_has_gone_with_its_container_is_an_error() {
        let mut command = Command::new("/gone");
        confine(&mut command, Path::new("/"), 1, 1).unwrap();
        let error = crate::Launched::stand_in(command).err().unwrap().to_string();
        assert!(error.contains("/gone: No such file"), "{error}");
    }
}
