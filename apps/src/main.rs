//! The `gasline` command.

fn main() -> std::process::ExitCode {
    gasline_cli::main()
}
