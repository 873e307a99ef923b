//! `gasline profile`.

use std::io::Write;
use std::path::PathBuf;

use gasline_report::profile::{FORMAT, Profile, Rank, file_name, page, summary};

use crate::Outcome;
use crate::json::Format;

const FILE: Format = Format { writer: "gasline run --profile", version: FORMAT, limit: 256 << 20 };

#[derive(clap::Args)]
pub struct Arguments {
    /// What `gasline run --profile` wrote
    #[arg(value_name = "FILE.json")]
    file: PathBuf,
    /// Where the page goes [default: FILE.html]
    #[arg(short, long, value_name = "PAGE")]
    output: Option<PathBuf>,
}

fn parse(bytes: &[u8]) -> Result<Profile, String> {
    #[derive(serde::Deserialize)]
    struct HasSites {
        #[expect(dead_code, reason = "it tells a profile from a benchmark's results")]
        sites: serde::de::IgnoredAny,
    }
    FILE.parse::<HasSites>(bytes)?;
    let profile: Profile = FILE.parse(bytes)?;
    let sites = profile.sites.iter().chain(&profile.handlers);
    let of_sites = sites.flat_map(|site| [site.seconds, site.waiting]);
    let mut times = of_sites.chain(profile.ranks.iter().flat_map(Rank::parts));
    if !times.all(|seconds| (0.0..1e15).contains(&seconds)) {
        return Err("has a time that is negative or absurd".into());
    }
    Ok(profile)
}

pub fn main(Arguments { file, output }: &Arguments) -> Outcome {
    let profile = FILE.read(file, parse)?;
    let path = output.clone().unwrap_or_else(|| file_name(file, "html"));
    if path.canonicalize().is_ok_and(|path| file.canonicalize().is_ok_and(|file| file == path)) {
        return Err(
            format!("the page would replace {}; give another with -o", file.display()).into()
        );
    }
    std::fs::write(&path, page(&profile)).map_err(|cause| {
        format!("cannot write {}: {cause}; give another with -o", path.display())
    })?;
    let summary = summary(&profile).join("\n");
    // The page is written, so a reader that has gone has missed nothing.
    let _ = writeln!(std::io::stdout(), "{summary}\nThe page is {}", path.display());
    Ok(0)
}

#[test]
fn format_1_is_read_with_any_field_missing_and_other_files_are_refused() {
    let least = r#"{"format":1,"sites":[{"place":"a.c:1","call":"f","calls":0,"bytes":9,"seconds":2}],
        "ranks":[{}],"matrix":{"bytes":[[1,2,3],[]]}}"#;
    let mut profile = parse(format!("\u{feff}{least}").as_bytes()).unwrap();
    let html = page(&profile);
    profile.program = "\"\\\n\u{1}é𝛑".repeat(100_000);
    assert!(parse(profile.json().as_bytes()).unwrap() == profile);
    assert!(html.contains("a.c:1") && !html.contains("NaN"));
    for (text, cause) in [
        (r#"{"format":2,"sites":[]}"#, "format 2"),
        (r#"{"format":1,"runs":[]}"#, "missing field `sites`"),
        (r#"{"format":1,"sites":[{"seconds":-1}]}"#, "negative"),
        ("<!DOCTYPE html>", "is not a file that `gasline run --profile` wrote"),
    ] {
        assert!(parse(text.as_bytes()).unwrap_err().contains(cause), "{text}");
    }
}
