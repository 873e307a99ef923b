//! Keeps the core in the layers that docs/architecture.md describes.

use std::path::{Path, PathBuf};

/// From the bottom up. A module may use only those that come before it.
const LAYERS: &str = "sync float error platform policy hot_lock thread diagnostics profile event topology layout gpu memory \
                      transport conduits control am collective device rma segment progress \
                      runtime stand_in raw extension tests";

/// The most files that may add methods to `Runtime`, so that it stays a thin face.
const MAX_FACE_FILES: usize = 6;

fn rust_files(directory: &Path) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    entries.flat_map(|path| if path.is_dir() { rust_files(&path) } else { vec![path] }).collect()
}

/// Each file but `lib.rs`, with its top-level module and its code without comments.
fn sources() -> Vec<(PathBuf, String, String)> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let read = |path: PathBuf| {
        let top = Path::new(path.strip_prefix(&root).unwrap().iter().next().unwrap());
        let module = top.file_stem().unwrap().to_str().unwrap().to_owned();
        let text = std::fs::read_to_string(&path).unwrap();
        let code = text.lines().map(|line| line.split("//").next().unwrap()).collect::<Vec<_>>();
        (path, module, code.join("\n"))
    };
    rust_files(&root).into_iter().map(read).filter(|(_, module, _)| module != "lib").collect()
}

/// The first names of the paths that follow `crate::`, in a group or alone.
fn used_names(code: &str) -> impl Iterator<Item = &str> {
    let paths = code.split("crate::").skip(1).flat_map(|rest| match rest.strip_prefix('{') {
        Some(group) => group.split("};").next().unwrap().split(',').collect(),
        None => vec![rest],
    });
    paths.filter_map(|path| path.trim().split(|c: char| !c.is_alphanumeric() && c != '_').next())
}

#[test]
fn a_module_uses_only_the_layers_below_it() {
    let level = |name: &str| LAYERS.split_whitespace().position(|layer| layer == name);
    for (path, module, code) in sources() {
        let own = level(&module).unwrap_or_else(|| panic!("give `{module}` a place in LAYERS"));
        let above: Vec<_> = used_names(&code).filter(|name| level(name) > Some(own)).collect();
        assert!(above.is_empty(), "{} uses {above:?}, which come after it", path.display());
    }
}

#[test]
fn the_runtime_is_a_face_in_few_files() {
    let is_face = |code: &str| code.lines().any(|line| line.starts_with("impl Runtime "));
    let files: Vec<_> = sources().into_iter().filter(|(.., code)| is_face(code)).collect();
    assert!((1..=MAX_FACE_FILES).contains(&files.len()), "{} files", files.len());
    assert!(files.iter().all(|(_, module, _)| module == "runtime"));
}
