#![no_main]

libfuzzer_sys::fuzz_target!(|messages: Vec<&[u8]>| gasline::fuzz::stream(&messages));
