//! The ranks of the launch tests. The first argument says what they do.

mod start;

fn main() {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["hello"] => start::hello(),
        ["parent"] => start::parent(),
        ["refuse"] => start::refuse(),
        ["cpus"] => start::cpus(),
        _ => panic!("unknown arguments {arguments:?}"),
    }
}
