//! The API's description is complete and current.

use std::{env, fs};

#[test]
fn the_checked_in_spec_is_current() {
    let file = concat!(env!("CARGO_MANIFEST_DIR"), "/../../openapi/openapi.json");
    let generated = sandgate_api::spec().to_pretty_json().unwrap() + "\n";
    if env::var_os("UPDATE_OPENAPI").is_some() {
        fs::write(file, &generated).unwrap();
    }
    let checked_in = fs::read_to_string(file).unwrap();
    assert!(checked_in.lines().eq(generated.lines()), "run this test again with UPDATE_OPENAPI=1");
}
