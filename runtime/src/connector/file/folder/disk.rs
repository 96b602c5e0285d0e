//! A folder on a disk.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use super::handle::{FileHandle, KeptFile};
use super::{Bytes, Folder, Stamp, Tail, is_hidden};
use crate::base::folders::sync_upwards;

/// Less than this is not worth opening a file for.
const BLOCK_BYTES: usize = 64 << 10;

#[derive(Debug)]
pub(in crate::connector::file) struct Disk(pub(in crate::connector::file) PathBuf);

impl Disk {
    /// As [`Folder::locate`], which for the working folder gives an empty path.
    fn folder(&self, within: &Path) -> PathBuf {
        Path::new(".").join(self.locate(within))
    }
}

impl Folder for Disk {
    fn locate(&self, file: &Path) -> PathBuf {
        if file.as_os_str().is_empty() { self.0.clone() } else { self.0.join(file) }
    }

    fn list(&self, levels: usize) -> io::Result<Vec<(PathBuf, Stamp)>> {
        let (mut files, mut folders) = (Vec::new(), vec![(PathBuf::new(), 1)]);
        while let Some((folder, level)) = folders.pop() {
            for entry in fs::read_dir(self.folder(&folder))? {
                let entry = entry?;
                let (name, path) = (entry.file_name(), entry.path());
                match fs::metadata(&path) {
                    Ok(found) if !found.is_dir() => {
                        files.push((folder.join(name), (found.len(), found.modified()?)))
                    }
                    Ok(_) if level < levels && !is_hidden(&name) => {
                        folders.push((folder.join(name), level + 1))
                    }
                    Ok(_) => {}
                    // A link that leads nowhere is an error to whoever opens it.
                    Err(_) if path.is_symlink() => files.push((folder.join(name), (0, UNIX_EPOCH))),
                    // It has just been renamed.
                    Err(error) if error.kind() == ErrorKind::NotFound => {}
                    Err(error) => return Err(error),
                }
            }
        }
        Ok(files)
    }

    fn has_file(&self, file: &Path) -> io::Result<bool> {
        let path = self.locate(file);
        Ok(path.try_exists()? && !path.is_dir())
    }

    fn open(&self, file: &Path) -> io::Result<(Box<dyn Bytes>, Stamp)> {
        let path = self.locate(file);
        let file = File::open(&path)?;
        let found = file.metadata()?;
        Ok((Box::new(FileHandle::new(file, &path)?), (found.len(), found.modified()?)))
    }

    fn create_once(&self, file: &Path, bytes: &[u8]) -> io::Result<()> {
        let (folder, path) = (self.folder(Path::new("")), self.locate(file));
        fs::create_dir_all(&folder)?;
        sync_upwards(&folder)?;
        // Tasks open at the same moment, so the file appears whole. A lock would not do: a frozen
        // node could hold it for ever.
        let draft = path.with_extension(format!("{:x}", fastrand::u64(..)));
        let mut written = File::create(&draft)?;
        written.write_all(bytes).and_then(|()| written.sync_all())?;
        let linked = fs::hard_link(&draft, path);
        fs::remove_file(&draft)?;
        match linked {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error),
            _ => self.sync(Path::new("")),
        }
    }

    fn append(
        &self,
        file: &Path,
        tail: &mut Tail,
        bytes: &mut Vec<u8>,
        is_last: bool,
    ) -> io::Result<()> {
        if bytes.len() < BLOCK_BYTES && !is_last {
            return Ok(());
        }
        // Over NFS, a write that failed shows only in a sync of the handle that made it. So no handle
        // is closed without one.
        let handle = match tail.kept.take() {
            Some(kept) => Ok(kept),
            None if tail.written == 0 => KeptFile::new(File::create(self.locate(file))?),
            None => KeptFile::new(File::options().append(true).open(self.locate(file))?),
        };
        let (Ok(KeptFile(file)) | Err(file)) = &handle;
        { file }.write_all(bytes)?;
        if is_last || handle.is_err() {
            file.sync_all()?;
        } else {
            // This has the disk begin at once, so that little is left for the sync, which the task waits for.
            #[cfg(target_os = "linux")]
            let _ = rustix::fs::fadvise(file, tail.written, None, rustix::fs::Advice::DontNeed);
        }
        (tail.written, tail.kept) = (tail.written + bytes.len() as u64, handle.ok());
        bytes.clear();
        Ok(())
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        let within = to.parent().unwrap_or(to);
        if !self.folder(within).try_exists()? {
            fs::create_dir_all(self.folder(within))?;
            within.ancestors().try_for_each(|folder| self.sync(folder))?;
        }
        fs::rename(self.locate(from), self.locate(to))
    }

    fn remove(&self, file: &Path) -> io::Result<()> {
        fs::remove_file(self.locate(file))
    }

    fn sync(&self, folder: &Path) -> io::Result<()> {
        File::open(self.folder(folder))?.sync_all()
    }
}
