//! The undo journal. A damaged part must not cost a record that follows it.
#![no_main]

#[path = "../../userspace/controller/src/patching/journal/format.rs"]
mod format;

fn seal(json: &[u8]) -> Vec<u8> {
    [format!("\n{:08x} ", crc32fast::hash(json)).as_bytes(), json].concat()
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    // With checksums, so that the records' parser is reached.
    let sealed: Vec<u8> =
        bytes.split(|&byte| byte == b'\n').flat_map(|text| seal(text.get(9..).unwrap_or(text))).collect();
    for text in [bytes, &sealed] {
        let last = format::Record::Stub { at: 1, len: 2 };
        if let Ok(records) = format::parse(&[text, &format::line(&last).unwrap()].concat()) {
            assert_eq!(records.last(), Some(&last));
        }
    }
});
