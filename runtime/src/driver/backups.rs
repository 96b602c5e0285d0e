//! Backing up and restoring, for the `standfast` command.

use std::path::Path;
use std::time::Duration;

use super::console::Console;
use super::control::{Instruction, Reply};
use super::store::{open_alone, open_to_read};
use crate::base::config::Config;
use crate::base::error::{Error, Result, fail};
use crate::base::time::Timestamp;
use crate::engine::store::{Backup, Copied, Savepoint, Source};

/// What a backup or a restore tells of its progress.
pub type Progress<'a> = &'a mut dyn FnMut(&str);

/// What the names of the savepoints that backups make begin with. The time and a random number follow.
const PIN: &str = "standfast-backup-";

/// Whether a backup has left this savepoint behind, as its command and its node both died.
fn is_abandoned(savepoint: &str) -> bool {
    let made = savepoint.strip_prefix(PIN).and_then(|rest| rest.split_once('-')?.0.parse().ok());
    made.is_some_and(|made| Timestamp::from_millis(made) + Duration::from_secs(24 * 3600) < now())
}

fn now() -> Timestamp {
    Timestamp::of(super::Clock::new().now())
}

fn counting(tell: Progress<'_>) -> impl FnMut(Copied) {
    |it| tell(&format!("{} files to go; {} copied", it.left, bytesize::ByteSize(it.bytes)))
}

/// Copies the job of `store` to `target`. If that runs on other machines, `config` says how to reach a node.
pub async fn back_up(
    store: &Path,
    target: &Path,
    config: Option<&Config>,
    tell: Progress<'_>,
) -> Result<Copied> {
    let objects = open_to_read(store)?;
    let mut source = Source::open(&*objects).await?;
    let node = match (Console::local(store).await?.pop(), config) {
        (None, Some(config)) if config.clustered().is_some() && !source.is_at_rest() => {
            Some(Console::remote(config, None).await?)
        }
        (node, _) => node,
    };
    if node.is_none() && !source.is_at_rest() {
        fail!(
            Request,
            "the job on {} was not stopped, and does not run on this machine, so the store may lack answers that were \
             given; start the job, or if it runs elsewhere give a node's settings with --config",
            store.display()
        );
    }
    let (target, _lock) = open_alone(target)?;
    let Some(mut node) = node else { return source.copy_to(&*target, now(), counting(tell)).await };
    for abandoned in Savepoint::names(&*objects).await?.iter().filter(|it| is_abandoned(it)) {
        Savepoint::delete(&*objects, abandoned).await?;
    }
    let name = format!("{PIN}{}-{:08x}", now().as_millis(), fastrand::u32(..));
    let show = |reply| {
        if let Reply::Progress(step) = reply {
            tell(&step);
        }
        Ok::<_, Error>(())
    };
    let pinned = node.ask(&Instruction::Pin(name.clone()), show).await;
    let copied = async {
        pinned?;
        source.choose(&name).await?;
        source.copy_to(&*target, now(), counting(tell)).await
    };
    let copied = copied.await;
    // The node does this too, unless it has gone meanwhile.
    let _ = Savepoint::delete(&*objects, &name).await;
    copied
}

/// Fills the empty `store` from `backup`.
pub async fn restore(backup: &Path, store: &Path, tell: Progress<'_>) -> Result<Copied> {
    let not_ours = |error: Error| error.within("there is no backup");
    let objects = open_to_read(backup).map_err(not_ours)?;
    let Some(whole) = Backup::read(&*objects).await? else {
        fail!(Request, "{} is not a backup; make one with `standfast backup`", backup.display());
    };
    let (store, _lock) = open_alone(store)?;
    whole.restore(&*objects, &*store, (fastrand::u64(..), now()), counting(tell)).await
}
