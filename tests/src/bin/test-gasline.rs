//! The `gasline` command, built here because cargo gives a test only its own package's programs.

fn main() -> std::process::ExitCode {
    gasline_cli::main()
}
