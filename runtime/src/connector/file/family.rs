//! The files that make up one log: the live one, and those that rotation has made of it.

use std::collections::HashSet;
use std::fs::{self, Metadata};
use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

const COMPRESSED: [&str; 6] = ["gz", "bz2", "xz", "zst", "zip", "lz4"];

/// A file of the log, as it was listed.
#[derive(Clone, PartialEq)]
pub(super) struct LogFile {
    pub(super) path: PathBuf,
    born: SystemTime,
    /// When it was last written. The live file has none.
    pub(super) written: Option<SystemTime>,
    pub(super) is_empty: bool,
}

pub(super) fn inode(metadata: &Metadata) -> u64 {
    #[cfg(unix)]
    return std::os::unix::fs::MetadataExt::ino(metadata);
    #[cfg(not(unix))]
    0
}

fn born(metadata: &Metadata) -> io::Result<SystemTime> {
    metadata.created().or_else(|_| metadata.modified())
}

/// Whether `text` begins with a year, a month and a day, as `2030-01-31` and `20300131` do.
fn starts_with_date(mut text: &str) -> bool {
    [(4, 1970..=2999), (2, 1..=12), (2, 1..=31)].into_iter().all(|(width, range)| {
        let Some((digits, rest)) = text.split_at_checked(width) else { return false };
        text = rest.strip_prefix(['-', '_', '.']).unwrap_or(rest);
        digits.bytes().all(|it| it.is_ascii_digit())
            && digits.parse().is_ok_and(|number: u16| range.contains(&number))
    })
}

/// Whether `name` is what rotation makes of `live`: a number or a date has been put in. A number
/// counts only after a dot, as `worker-2.log` is the log of another worker.
fn is_rotated(name: &str, live: &Path) -> bool {
    let text =
        |part: Option<&std::ffi::OsStr>| part.unwrap_or_default().to_string_lossy().into_owned();
    let is_stamp = |stamp: &str| match stamp.split_at_checked(1) {
        Some((".", rest)) => rest.starts_with(|c: char| c.is_ascii_digit()),
        Some(("-" | "_", rest)) => starts_with_date(rest),
        _ => false,
    };
    let packed = name.rsplit_once('.').filter(|(_, ending)| COMPRESSED.contains(ending));
    let name = packed.map_or(name, |(plain, _)| plain);
    let ending = format!(".{}", text(live.extension()));
    let inside =
        name.strip_prefix(&text(live.file_stem())).and_then(|rest| rest.strip_suffix(&ending));
    let after = name.strip_prefix(&text(live.file_name()));
    inside.into_iter().chain(after).any(is_stamp)
}

pub(super) fn is_compressed(path: &Path) -> bool {
    path.extension().is_some_and(|ending| COMPRESSED.iter().any(|it| ending == *it))
}

/// The files of the log, oldest first.
pub(super) fn family(live: &Path) -> io::Result<Vec<LogFile>> {
    let member = |path: PathBuf| {
        let metadata = fs::metadata(&path).ok().filter(Metadata::is_file)?;
        let written = metadata.modified().ok().filter(|_| path != live);
        Some(LogFile { written, born: born(&metadata).ok()?, is_empty: metadata.len() == 0, path })
    };
    // If the path is a link, what it points to may be rotated too, and is not a file of its own.
    let target = live.is_symlink().then(|| live.canonicalize().ok()).flatten();
    let mut members = Vec::new();
    for log in [live].into_iter().chain(target.as_deref()) {
        let folder = log.parent().filter(|it| !it.as_os_str().is_empty()).unwrap_or(Path::new("."));
        for entry in fs::read_dir(folder)? {
            let name = entry?.file_name();
            if is_rotated(&name.to_string_lossy(), log) {
                members.extend(member(log.with_file_name(name)));
            }
        }
    }
    if let Some(target) = target {
        let mut seen = HashSet::from([target]);
        members.retain(|it| it.path.canonicalize().is_ok_and(|path| seen.insert(path)));
    }
    // Within one tick of the clock, a higher number is older, and a later date is younger.
    let number = |path: &Path| path.extension()?.to_str()?.parse::<u16>().ok();
    members.sort_by_key(|it| (it.written, std::cmp::Reverse(number(&it.path)), it.path.clone()));
    Ok(members.into_iter().chain(member(live.to_owned())).collect())
}

/// A file that a link may have pointed to after `old`, whose `metadata` this is, and before `new`.
/// Its path differs from theirs only where they differ from each other, and it was made between them.
pub(super) fn passed_over(
    old: &Path,
    metadata: &Metadata,
    new: &Path,
) -> io::Result<Option<PathBuf>> {
    const MOST_LOOKED_AT: usize = 10_000;
    let (old, text) = (old.to_string_lossy(), new.to_string_lossy());
    let alike = |pairs: &mut dyn Iterator<Item = (char, char)>| {
        pairs.take_while(|(a, b)| a == b).map(|(a, _)| a.len_utf8()).sum::<usize>()
    };
    let is_numeric = |it: char| it.is_ascii_digit();
    let start = text[..alike(&mut old.chars().zip(text.chars()))].trim_end_matches(is_numeric);
    let end = &text[text.len() - alike(&mut old.chars().rev().zip(text.chars().rev()))..];
    let end = end.trim_start_matches(is_numeric);
    let top = start.rfind('/').map_or("/", |slash| &start[..=slash]);
    let mut paths = vec![PathBuf::from(top)];
    for _ in text[top.len().min(text.len())..].split('/') {
        let inside =
            paths.iter().filter_map(|folder| fs::read_dir(folder).ok()).flatten().flatten();
        paths = inside.map(|entry| entry.path()).take(MOST_LOOKED_AT).collect();
    }
    let (after, since, before) =
        (born(metadata)?, metadata.modified()?, born(&fs::metadata(new)?)?);
    let is_between = |it: Metadata| {
        let is_timely = born(&it).is_ok_and(|born| after < born && born <= before);
        it.is_file()
            && it.len() > 0
            && is_timely
            && it.modified().is_ok_and(|written| written >= since)
    };
    Ok(paths.into_iter().find(|path| {
        let name = path.to_string_lossy();
        let fits = name.starts_with(start) && name.ends_with(end) && path != new;
        fits && fs::symlink_metadata(path).is_ok_and(is_between)
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rotated_name_has_a_number_after_a_dot_or_a_date() {
        let rotated = "app.log.1 app.2.log app.log.3.gz app-2030-01-31.log app_2030_01_31.log \
                       app.log-20300131 app.log-2030013123.gz app-2030-01-31T12-00-00.000.log.gz";
        let others = "app.log app-2.log app_2.log app.log-2 app-8080.log app-12345678.log \
                      app-20301301.log app-2-2030-01-31.log app-2.log.1 app-errors.log appé.log";
        for (names, expected) in [(rotated, true), (others, false)] {
            for name in names.split(' ') {
                assert_eq!(is_rotated(name, Path::new("logs/app.log")), expected, "{name}");
            }
        }
    }
}
