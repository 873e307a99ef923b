//! The ranks of the launch tests. The first argument says what they do.

mod end;
mod scatter;
mod signals;
mod start;
mod streams;

fn main() {
    if std::env::var_os("GASLINE_TEST_UDP_CLIENT").is_some() {
        gasline_boot::launch::gasnet::launch_udp_client(&std::env::args_os().collect::<Vec<_>>());
    }
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["hello"] => start::hello(),
        ["parent"] => start::parent(),
        ["refuse"] => start::refuse(),
        ["placement"] => start::placement(),
        ["catch", catchers] => signals::catch(catchers.parse().unwrap()),
        ["closed"] => streams::closed(),
        ["ask"] => streams::ask(),
        ["stranger"] => streams::stranger(),
        ["cpus"] => start::cpus(),
        ["end", how, status, meanwhile] => end::end(how, status.parse().unwrap(), meanwhile),
        ["hurry", seed] => end::hurry(seed.parse().unwrap(), false),
        ["finish", seed] => end::hurry(seed.parse().unwrap(), true),
        ["scatter", seed, status] => {
            scatter::end_at_random(seed.parse().unwrap(), status.parse().ok())
        }
        ["exit-inside-run", then] => scatter::exit_inside_run(then),
        ["exit-inside-task"] => scatter::exit_inside_task(),
        ["straggle"] => end::straggle(),
        ["outlive"] => end::outlive(),
        ["children"] => end::children(),
        ["footprint"] => end::footprint(),
        ["churn"] => end::churn(),
        ["hang"] => end::hang(),
        ["attach", size] => end::attach(size),
        ["attach", size, "after-mapping", mapped] => {
            let len = gasline_boot::parse_size(mapped).unwrap() as usize;
            let _untouched = std::hint::black_box(Vec::<u8>::with_capacity(len));
            end::attach(size);
        }
        _ => panic!("unknown arguments {arguments:?}"),
    }
}
