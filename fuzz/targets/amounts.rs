//! A size, a sum, a time or a name that is accepted is not negative, and reads back as it is written.
#![no_main]

use sandgate_model::{ByteSize, Money, Rate, SandboxId, Seconds, TemplateName};
use serde_json::{from_str, to_string};

/// Above this many dollars, a float no longer holds every nano-dollar.
const EXACT_DOLLARS: f64 = 1e6;

libfuzzer_sys::fuzz_target!(|text: &str| {
    for size in [text.parse::<ByteSize>().ok(), from_str(text).ok()].into_iter().flatten() {
        assert!(!text.trim().starts_with('-'));
        assert_eq!(size.to_string().parse::<ByteSize>().unwrap(), size);
    }
    if let Ok(money) = from_str::<Money>(text) {
        let again = from_str::<Money>(&to_string(&money).unwrap()).unwrap();
        assert!(money.nanos() >= 0 && (again == money || money.dollars() > EXACT_DOLLARS));
        assert_eq!(Rate { per_hour: money }.cost(Seconds::new(3600).0), money);
    }
    if let Ok(time) = from_str::<Seconds>(text) {
        let again = from_str::<Seconds>(&to_string(&time).unwrap()).unwrap();
        assert_eq!(time.0.abs_diff(again.0).as_micros(), 0);
    }
    if let Ok(id) = text.parse::<SandboxId>() {
        assert!(!id.as_str().contains(['/', '\0']) && !id.as_str().starts_with(['.', '-']));
        assert_eq!(id.to_string().parse::<SandboxId>().unwrap(), id);
    }
    if let Ok(name) = text.parse::<TemplateName>() {
        let again = name.to_string().parse::<TemplateName>().unwrap();
        assert_eq!((&again.name, again.tag_or_default()), (&name.name, name.tag_or_default()));
    }
});
