//! Proof that the simulator can fail. It stands alone so that its release build is quick.

mod common;

use common::chaos;

#[test]
fn every_planted_bug_is_caught_shrunk_and_replayed() {
    let (_, listed, _) = chaos(&["--list-bugs"]);
    assert!(listed.lines().count() >= 52);
    for bug in listed.lines() {
        let (success, text, counts) = chaos(&["--seeds", "2000", "--plant", bug]);
        assert!(
            !success && counts["failed"] == 1 && text.contains("timeline:"),
            "{bug} was missed"
        );
        let command =
            text.lines().find_map(|line| line.strip_prefix("to repeat it: standfast-chaos "));
        let (_, again, _) = chaos(&command.unwrap().split(' ').collect::<Vec<_>>());
        assert_eq!(again.lines().next(), text.lines().next());
        println!("{bug}: seed {}, {} faults", counts["seeds"], text.matches("[[fault]]").count());
    }
}
