//! The evaluator for seccomp filters must end on any program. The input is a `seccomp_data`, then the filter.
#![no_main]

#[path = "../../userspace/process/src/seccomp/bpf.rs"]
mod bpf;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Some((data, filter)) = bytes.split_first_chunk::<64>() {
        let data: Vec<u32> = data.as_chunks().0.iter().map(|word| u32::from_le_bytes(*word)).collect();
        let instruction = |&[a, b, jt, jf, ref k @ ..]: &[u8; 8]| libc::sock_filter {
            code: u16::from_le_bytes([a, b]),
            jt,
            jf,
            k: u32::from_le_bytes(*k),
        };
        bpf::evaluate(&filter.as_chunks().0.iter().map(instruction).collect::<Vec<_>>(), &data);
    }
});
