use std::{fs, path::Path};

/// Each module of `control` may use only the modules before it.
const ORDER: [&str; 15] = [
    "error",
    "digest",
    "retry",
    "tasks",
    "settings",
    "auth",
    "backends",
    "metering",
    "links",
    "scheduler",
    "lifecycle",
    "sandbox",
    "images",
    "billing",
    "background_jobs",
];

fn source_of(path: &Path) -> String {
    match fs::read_dir(path) {
        Ok(files) => files.map(|file| source_of(&file.unwrap().path())).collect(),
        Err(_) => fs::read_to_string(path).unwrap(),
    }
}

/// The first name of each path in the crate that `source` uses.
fn used_from_crate(source: &str) -> Vec<&str> {
    let mut names = Vec::new();
    for line in source.split("use crate::").skip(1).map(|rest| rest.split(';').next().unwrap()) {
        let mut depth = 0;
        for piece in line.trim_start_matches('{').split(',') {
            let name = piece.trim().split([':', '}']).next().unwrap();
            names.extend((depth == 0 && !name.is_empty()).then_some(name));
            depth += piece.matches('{').count() as i32 - piece.matches('}').count() as i32;
        }
    }
    names
}

#[test]
fn each_part_uses_only_the_parts_before_it() {
    let folder = sandgate_harness::repository_file("crates/control/src");
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        let part = path.file_stem().unwrap().to_str().unwrap();
        if part == "lib" {
            continue;
        }
        let earlier = &ORDER[..ORDER.iter().position(|known| *known == part).expect(part)];
        for used in used_from_crate(&source_of(&path)) {
            let is_allowed =
                ["Error", "Result", "now", part].contains(&used) || earlier.contains(&used);
            assert!(is_allowed, "`{part}` uses `{used}`");
        }
    }
}
