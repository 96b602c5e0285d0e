//! Backing up and restoring, for the `standfast` command.

use std::path::Path;

use super::console::Console;
use super::control::{Instruction, Reply};
use super::store::{open_alone, open_to_read};
use crate::base::config::Config;
use crate::base::error::{Error, Result, fail};
use crate::base::time::Timestamp;
use crate::engine::store::{Backup, Copied, Savepoint, Source};

/// What a backup or a restore tells of its progress.
pub type Progress<'a> = &'a mut dyn FnMut(&str);

fn now() -> Timestamp {
    Timestamp::of(super::Clock::new().now())
}

fn counting(tell: Progress<'_>) -> impl FnMut(Copied) {
    |it| {
        tell(&format!(
            "{} of {} files, {}",
            it.files,
            it.files + it.left,
            bytesize::ByteSize(it.bytes)
        ))
    }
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
    let name = format!("backup-{:08x}", fastrand::u32(..));
    let show = |reply| {
        if let Reply::Progress(step) = reply {
            tell(&step);
        }
        Ok::<_, Error>(())
    };
    node.ask(&Instruction::Pin(name.clone()), show).await?;
    let copied = async {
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
