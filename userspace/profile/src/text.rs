//! The one way in which the bytes of a saved profile become text.

use std::io::{BufRead, BufReader, Read};

use encoding_rs_io::DecodeReaderBytesBuilder;

/// Drops a byte-order mark, and converts what one marks as UTF-16.
pub fn decoded(input: impl Read) -> impl BufRead {
    BufReader::with_capacity(1 << 16, DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(input))
}
