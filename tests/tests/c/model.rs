//! The seeded model in `client/model.c`.

mod faults {
    use std::time::{Duration, Instant};

    use gasline_tests::soak_time;

    use crate::install::{CLIENT, PATHS, job};

    #[test]
    fn objects_come_and_go_under_traffic_with_level_memory_and_all_output() {
        let started = Instant::now();
        let is_soaking = || soak_time().is_some_and(|time| started.elapsed() < time);
        for seed in (0..).take_while(|seed| *seed < PATHS.len() || is_soaking()) {
            println!("seed {seed}");
            let ranks = 3 + seed as u32 % 3;
            let progress = ["runtime", "handlers", "off"][seed / 2 % 3];
            job(ranks, PATHS[seed % PATHS.len()], &CLIENT)
                .flags(["--progress", progress])
                .arg("model")
                .env("MODEL_SEED", seed.to_string())
                .env("MODEL_ROUNDS", if seed < PATHS.len() { "300" } else { "2000" })
                .env("GASLINE_CHANNELS", (1 + seed % 2).to_string())
                .limit(Duration::from_secs(300))
                .run()
                .succeeded()
                .printed("result ", 1000 * ranks as usize);
        }
    }
}
