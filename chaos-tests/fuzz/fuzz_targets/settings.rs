//! Settings, times and batch ids.
#![no_main]

libfuzzer_sys::fuzz_target!(|text: &str| {
    let _ = standfast::Config::from_toml(text);
    if let Ok(time) = text.parse::<standfast::Timestamp>() {
        assert_eq!(time.to_string().parse::<standfast::Timestamp>(), Ok(time));
    }
    if let Ok(id) = text.parse::<standfast::BatchId>() {
        assert_eq!(id.to_string().parse::<standfast::BatchId>(), Ok(id));
    }
});
