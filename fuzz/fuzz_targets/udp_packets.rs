#![no_main]

libfuzzer_sys::fuzz_target!(|packets: Vec<&[u8]>| gasline_conduit::reliable::fuzz::packets(&packets));
