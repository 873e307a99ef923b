//! Several programs in one job, written as for mpirun: `a ARGS : -n 2 b ARGS`.

use std::ffi::OsString;

use gasline_boot::launch::Program;

const DIVIDER: &str = ":";

/// Stands for an argument that is only a colon.
const ESCAPED_DIVIDER: &str = r"\:";

const ADVICE: &str = r"for an argument that is only a colon, write '\:'";

/// Divides `words` into the first program's command and the other programs.
pub fn divide(mut words: Vec<OsString>) -> Result<(Vec<OsString>, Vec<Program>), String> {
    // One at the end, as in `cut -d :`, divides nothing.
    if let Some(last) = words.last_mut().filter(|last| *last == DIVIDER) {
        *last = ESCAPED_DIVIDER.into();
    }
    let mut parts = words.split(|word| word == DIVIDER);
    let first = command(parts.next().unwrap_or_default());
    Ok((first, parts.map(program).collect::<Result<_, _>>()?))
}

fn command(words: &[OsString]) -> Vec<OsString> {
    words
        .iter()
        .map(|word| if word == ESCAPED_DIVIDER { DIVIDER.into() } else { word.clone() })
        .collect()
}

fn program(mut words: &[OsString]) -> Result<Program, String> {
    let mut program = Program { ranks: 1, ..Program::default() };
    while let Some(flag) =
        words.first().and_then(|word| word.to_str()).filter(|w| w.starts_with('-'))
    {
        words = &words[1..];
        let joined = flag.split_once('=').filter(|_| flag.starts_with("--"));
        let joined =
            joined.or(flag.split_at_checked(2).filter(|(_, rest)| rest.parse::<u32>().is_ok()));
        let (flag, mut joined) =
            joined.map_or((flag, None), |(flag, value)| (flag, Some(value.into())));
        let mut value =
            || joined.take().or_else(|| words.split_off_first().cloned()).unwrap_or_default();
        match flag {
            "--" => break,
            "-n" | "-np" | "--np" | "--ranks" | "--ntasks" => {
                let ranks = gasline_env::count(&value().to_string_lossy());
                program.ranks = ranks.map_err(|why| format!("{flag}: {why}"))?;
            }
            "-x" => program.env.extend(super::exported(&value())),
            _ => return Err(format!("only -n and -x may follow a colon, not {flag}; {ADVICE}")),
        }
    }
    if words.is_empty() {
        return Err(format!("no program follows a colon; {ADVICE}"));
    }
    Ok(Program { command: command(words), ..program })
}
