//! Stored files and messages.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| standfast::internal::decode_everything(bytes));
