#![no_main]

libfuzzer_sys::fuzz_target!(|messages: Vec<&[u8]>| gasline_core::fuzz::stream(&messages));
