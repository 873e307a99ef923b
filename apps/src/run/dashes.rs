//! Long flags with one dash, as mpirun takes them. To clap, `-np` is `-n p` and `-host` is `-h`.

use std::ffi::OsString;

use clap::{Arg, Command};

/// A command line, with two dashes on each long flag of its subcommand.
pub fn doubled(gasline: &Command, mut words: Vec<OsString>) -> Vec<OsString> {
    let Some(command) = words.get(1).and_then(|name| gasline.find_subcommand(name)) else {
        return words;
    };
    let takes_value = |flag: &Arg| flag.get_action().takes_values();
    let mut rest = words.iter_mut().skip(2);
    // The program's own arguments begin at the first word that is neither a flag nor its value.
    while let Some(word) = rest.next().filter(|word| *word != "--") {
        let text = word.to_string_lossy().into_owned();
        let Some(letters) = text.strip_prefix('-') else { break };
        let name = letters.trim_start_matches('-').split('=').next().unwrap_or_default();
        let is_called = |flag: &&Arg| {
            flag.get_long()
                .into_iter()
                .chain(flag.get_all_aliases().unwrap_or_default())
                .any(|it| it == name)
        };
        let value_follows = if let Some(flag) = command.get_arguments().find(is_called) {
            if !letters.starts_with('-') {
                *word = OsString::from_iter(["-".as_ref(), word.as_os_str()]);
            }
            takes_value(flag) && !text.contains('=')
        } else {
            let shorts = command.get_arguments().filter(|flag| takes_value(flag));
            let shorts: Vec<_> = shorts.filter_map(Arg::get_short).collect();
            letters.split_once(&shorts[..]).is_some_and(|(_, value)| value.is_empty())
        };
        if value_follows {
            rest.next();
        }
    }
    words
}
