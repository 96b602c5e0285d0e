//! The sockets by which the command finds the processes on its machine that have a store.
//!
//! Each end talks only to its own user. The sockets are not in the store, which may be a bucket or a
//! shared disk. On Linux they are not files at all, so a process that dies leaves nothing behind.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tokio::net::{UnixListener, UnixStream};

use super::{Connection, Queue};
use crate::base::codec;

/// So many processes of one machine may have the same store, and still be found.
const SLOTS: usize = 64;

fn addresses(store: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let place = match store.to_str().filter(|it| it.contains("://")) {
        Some(url) => {
            let endpoint = ["AWS_ENDPOINT_URL", "AWS_ENDPOINT"]
                .map(std::env::var)
                .into_iter()
                .flatten()
                .next();
            format!(
                "{} {}",
                url.trim_end_matches('/'),
                endpoint.unwrap_or_default().trim_end_matches('/')
            )
        }
        None => store.canonicalize().unwrap_or_else(|_| store.to_owned()).display().to_string(),
    };
    let (folder, digest) =
        (if cfg!(target_os = "linux") { "\0" } else { "/tmp/" }, codec::digest(&place));
    (0..SLOTS).map(move |slot| format!("{folder}standfast-{digest:016x}-{slot}").into())
}

fn is_own_user(stream: &UnixStream) -> io::Result<bool> {
    Ok(stream.peer_cred()?.uid() == UnixStream::pair()?.0.peer_cred()?.uid())
}

fn bind(address: &Path) -> io::Result<UnixListener> {
    // A file outlasts its process.
    if !cfg!(target_os = "linux") && std::os::unix::net::UnixStream::connect(address).is_err() {
        let _ = std::fs::remove_file(address);
    }
    UnixListener::bind(address)
}

/// Takes the first free socket of `store`, and returns the work of listening there.
pub(in crate::driver) fn listen(store: &Path, queue: Queue) -> impl Future<Output = ()> + use<> {
    let listener = addresses(store).find_map(|address| bind(&address).ok());
    async move {
        let Some(listener) = listener else {
            return tracing::warn!(
                "no socket is to be had, so the `standfast` command cannot steer this process"
            );
        };
        loop {
            let Ok((stream, _)) = listener.accept().await else {
                // The process may be out of file descriptors for a while.
                tokio::time::sleep(Duration::from_millis(50)).await;
                continue;
            };
            let is_allowed = is_own_user(&stream).unwrap_or(false);
            let mut connection = Connection::new(Box::new(stream));
            match is_allowed {
                true => queue.admit(connection).await,
                false => connection.refuse("only the node's own user may steer it").await,
            }
        }
    }
}

/// A connection to each process here that has `store`.
#[cfg(feature = "cli")]
pub(in crate::driver) async fn connect(
    store: &Path,
) -> crate::base::error::Result<Vec<Connection>> {
    let (mut found, mut has_others) = (Vec::new(), false);
    for address in addresses(store) {
        let Ok(stream) = UnixStream::connect(address).await else { continue };
        match is_own_user(&stream) {
            Ok(true) => found.push(Connection::new(Box::new(stream))),
            _ => has_others = true,
        }
    }
    if found.is_empty() && has_others {
        crate::base::error::fail!(
            Request,
            "another user runs the job on {}; run the command as that user",
            store.display()
        );
    }
    Ok(found)
}
