#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| gasline_boot::fuzz::launcher_messages(bytes));
