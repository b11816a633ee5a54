//! Refusals and limits. `tests/docker` compares whole builds with Docker's.

use std::{collections::HashMap, path::Path};

use proptest::{prelude::*, test_runner::RngSeed};
use sandgate_archive::{append, blank_header};
use sandgate_model::{ByteSize, ImageConfig};
use tar::EntryType;

use super::*;

/// A file's text that begins with `->` makes it a link.
fn archive(files: &[(&str, &str)]) -> Vec<u8> {
    let mut tar = tar::Builder::new(Vec::new());
    for (name, text) in files {
        let link = text.strip_prefix("->").map(Path::new);
        let mut header = blank_header(link.map_or(EntryType::Regular, |_| EntryType::Symlink));
        let content = if link.is_some() { "" } else { text };
        header.set_size(content.len() as u64);
        append(&mut tar, header, Path::new(name), link, content.as_bytes()).unwrap();
    }
    tar.into_inner().unwrap()
}

fn plan(dockerfile: &str, files: &[(&str, &str)]) -> Result<Plan, String> {
    let files = [files, &[("Dockerfile", dockerfile)]].concat();
    let mut context = Context::read(&archive(&files)[..], ByteSize::mib(4)).unwrap();
    let parsed = Dockerfile::parse(&context.take_dockerfile("Dockerfile")?);
    let images = HashMap::from([("base".into(), ImageConfig::default())]);
    let inputs = Inputs { context, args: Default::default(), target: None, images };
    parsed.map_err(|error| error.to_string())?.plan(&inputs).map_err(|unplanned| match unplanned {
        Unplanned::Invalid(error) => error.to_string(),
        Unplanned::Needs { line, .. } => format!("line {line} needs something"),
    })
}

fn actions(dockerfile: &str, files: &[(&str, &str)]) -> String {
    let steps = plan(dockerfile, files).unwrap().steps;
    serde_json::json!(Vec::from_iter(steps.iter().flat_map(|it| &it.work).map(|it| &it.actions)))
        .to_string()
}

#[test]
fn what_is_not_supported_is_refused_with_its_line() {
    for (instruction, cause) in [
        ("RUN --mount=type=secret,id=a true", "`--mount=type=secret,id=a` is not supported"),
        ("RUN --mount=type=cache,from=a,target=/b true", "is not supported"),
        ("RUN --network=none true", "`--network=none` is not supported"),
        ("COPY --parents a /b", "`--parents` is not supported"),
        ("ADD --checksum=sha256:0 a /b", "`--checksum` is not supported"),
        ("ADD https://a.test/b.git /b", "Git"),
        ("COPY --chmod=u+x a /b", "octal"),
        ("COPY --from=1 a /b", "must come before"),
        ("COPY missing /b", "`missing` is not in the context"),
        ("COPY ../a /b", "outside the context"),
        ("COPY up /b", "`up` is not in the context"),
        ("COPY absolute /b", "`absolute` is not in the context"),
        ("COPY loop /b", "`loop` is not in the context"),
        ("ENV A=${B%.txt}", "must go on with"),
        ("ENV A=\"b", "not closed"),
        ("ENV A=${B:?required}", "B is not set. required"),
        ("ENV A", "expected NAME=value"),
        ("EXPOSE http", "not a port"),
        ("RUN cat <<END", "no line `END`"),
        ("FROM --platform=windows/amd64 base", "not windows/amd64"),
        ("FORM base", "unknown instruction"),
    ] {
        let files =
            [("a", ""), ("up", "->../../etc/passwd"), ("absolute", "->/etc"), ("loop", "->loop")];
        let error = plan(&format!("FROM base\n\n# note\n{instruction}\n"), &files).err().unwrap();
        assert!(error.starts_with("line 4: ") && error.contains(cause), "{instruction}: {error}");
    }
}

#[test]
fn here_documents_are_found_only_where_a_shell_would_find_them() {
    for (text, script) in [
        ("RUN <<A\none\nA", "one\n"),
        (
            "RUN cat << 'A' >x && cat <<-B\n# one\nA\n\ttwo\n\tB",
            "cat << 'A' >x && cat <<-B\n# one\nA\ntwo\nB",
        ),
        ("RUN echo $((1 << 2)) '<<A' <<<b", "echo $((1 << 2)) '<<A' <<<b"),
        ("RUN --mount=type=cache,target=/a a \\ \n# note\n\n  b", "a   b"),
    ] {
        let steps = plan(&format!("FROM base\n{text}\nUSER a"), &[]).unwrap().steps;
        let Action::Run(run) = &steps[1].work.as_ref().unwrap().actions[0] else {
            panic!("{text}")
        };
        assert_eq!((&run.argv[2][..], steps.len()), (script, 4), "{text}");
    }
}

#[test]
fn only_what_a_step_reads_changes_it() {
    let dockerfile = "FROM base\nCOPY src /src\nRUN <<A\ntrue\nA\nENTRYPOINT []\n";
    let files = [("src/a", "1"), ("src/b.log", "1"), ("other", "1"), (".dockerignore", "**/*.log")];
    let with = |changed| actions(dockerfile, &[&files[..], &[changed]].concat());
    let original = actions(dockerfile, &files);
    assert_eq!(with(("other", "2")), original);
    assert_eq!(with(("src/b.log", "2")), original);
    assert_ne!(with(("src/a", "2")), original);
    assert_ne!(with(("src/c", "")), original);
    assert_eq!(actions(&format!("\u{feff}{}", dockerfile.replace('\n', "\r\n")), &files), original);
}

#[test]
fn a_context_is_bounded_and_has_nothing_outside_itself() {
    let refusal = |tar: &[u8]| Context::read(tar, ByteSize(1 << 12)).err().unwrap().to_string();
    assert!(refusal(&archive(&[("a", &"a".repeat(1 << 12))])).contains("builds.max_context"));
    assert!(refusal(&archive(&[("a", "->/etc"), ("a/b", "")])).contains("not a folder"));
    assert!(refusal(&archive(&[("a", "")])[..512]).contains("cut short"));

    let mut header = blank_header(EntryType::Regular);
    header.as_old_mut().name[..4].copy_from_slice(b"../a");
    header.set_cksum();
    assert!(refusal(header.as_bytes()).contains("outside the context"));
}

#[test]
fn a_value_cannot_double_without_end() {
    let error =
        plan(&format!("FROM base\nENV A=a\n{}", "ENV A=$A$A\n".repeat(40)), &[]).err().unwrap();
    assert!(error.contains("256 KiB"), "{error}");
}

#[test]
fn a_short_dockerfile_cannot_expand_without_end() {
    let triggers = "ONBUILD RUN true\n".repeat(400);
    let children: String =
        (0..20).map(|n| format!("FROM parent AS s{n}\nCOPY --from={n} / /\n")).collect();
    for text in [
        format!("FROM base AS parent\n{triggers}{children}"),
        format!("FROM base\nEXPOSE{}", " 1-65535".repeat(99)),
    ] {
        let error = plan(&text, &[]).err().unwrap();
        assert!(error.contains("expands to too many"), "{error}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn no_line_causes_a_panic(
        keyword in "(ONBUILD )?(RUN|COPY|ADD|ENV|ARG|CMD|EXPOSE|VOLUME|WORKDIR|HEALTHCHECK|FROM) ",
        rest in r#"(<<|-|A|é|\$|\{|\}|:|=|"|'|\\|\[|\]|\*|/|\.| |\n|\r|#|\()*"#,
    ) {
        plan(&format!("FROM base\n{keyword}{rest}\nA\n"), &[("A", "")]).ok();
    }
}
