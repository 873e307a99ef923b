#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| gasline_boot::fuzz::pmi_replies(bytes));
