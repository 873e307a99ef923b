//! The command's man pages and shell completions, which an install generates from its definition.

use std::ffi::OsString;
use std::io;
use std::path::Path;

use clap::Command;
use clap_complete::{Generator, Shell};

use crate::Outcome;

/// `gasline --write-manual PREFIX/share` is no subcommand, since completions would then offer it.
pub const ARGUMENT: &str = "--write-manual";

/// Writes each file where `man` or its shell looks for it under `share`.
pub fn write(gasline: Command, share: Option<OsString>) -> Outcome {
    let share = share.ok_or(format!("{ARGUMENT} needs a directory, such as PREFIX/share"))?;
    let share = Path::new(&share);
    write_files(gasline, share)
        .map_err(|cause| format!("cannot write the manual in {}: {cause}", share.display()))?;
    Ok(0)
}

fn write_files(gasline: Command, share: &Path) -> io::Result<()> {
    let pages = share.join("man/man1");
    std::fs::create_dir_all(&pages)?;
    clap_mangen::generate_to(gasline.clone(), pages)?;

    let mut gasline = gasline.bin_name("gasline");
    gasline.build();
    for (shell, folder, name) in [
        (Shell::Bash, "bash-completion/completions", "gasline"),
        (Shell::Zsh, "zsh/site-functions", "_gasline"),
        (Shell::Fish, "fish/vendor_completions.d", "gasline.fish"),
    ] {
        let folder = share.join(folder);
        std::fs::create_dir_all(&folder)?;
        shell.try_generate(&gasline, &mut std::fs::File::create(folder.join(name))?)?;
    }
    Ok(())
}
