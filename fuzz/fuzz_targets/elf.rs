//! ELF files, with their symbols, unwind tables, exception tables, notes and block maps.
#![no_main]

use std::io::Write;

use reopt_image::block_map::BlockMap;
use reopt_image::trigger_note::TriggerNote;
use reopt_image::{Image, Registers};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = (BlockMap::from_elf(bytes), TriggerNote::from_elf(bytes));
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(bytes).unwrap();
    let Ok(image) = Image::open(file) else { return };
    let _ = (image.extent(), image.symbol_named("main"), image.imports("dlsym"), image.slots_for("dlsym").count());
    for start in image.function_starts().take(64) {
        let _ = (image.symbol_at(start), image.file_offset(start), image.read(start, 64), image.function_at(start));
        let Ok(frame) = image.frame(start, 0x5555_0000_0000) else { continue };
        assert_eq!(frame.rows[0].0, frame.range.start);
        assert!(frame.rows.is_sorted_by_key(|(from, _)| *from));
        for (_, row) in frame.rows.iter().take(64) {
            Registers::new([0x7000; 17]).caller(row, &Some);
        }
    }
});
