//! A file that is written atomically, through a temporary file and a rename.

use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tempfile::NamedTempFile;

pub(super) struct AtomicFile {
    /// The path as the user gave it.
    name: PathBuf,
    target: Target,
}

enum Target {
    /// A file to replace, with links followed.
    Path(PathBuf),
    /// Our standard output or error. Replacing its file would lose what has been printed.
    Output(File),
    /// A pipe or a device, which cannot be replaced.
    Special,
}

impl AtomicFile {
    /// Checks that the file can be written, and leaves nothing behind.
    pub(super) fn prepare(name: PathBuf) -> Result<Self> {
        let find = || {
            let path = match fs::metadata(&name) {
                Ok(found) if found.is_file() => match own_output(&found) {
                    Some(output) => return Ok(Target::Output(output)),
                    // A rename would ignore the permissions.
                    None if found.permissions().readonly() => {
                        return Err(ErrorKind::PermissionDenied.into());
                    }
                    None => fs::canonicalize(&name)?,
                },
                Ok(found) if found.is_dir() => return Err(ErrorKind::IsADirectory.into()),
                Ok(_) => return Ok(Target::Special),
                Err(error) if name.as_os_str().as_encoded_bytes().ends_with(b"/") => {
                    return Err(error);
                }
                Err(error) if error.kind() == ErrorKind::NotFound => std::path::absolute(&name)?,
                Err(error) => return Err(error),
            };
            temporary(&path).map(|_| Target::Path(path))
        };
        Ok(Self { target: find().with_context(|| failure(&name))?, name })
    }

    pub(super) fn would_replace(&self, other: &Self) -> bool {
        matches!((&self.target, &other.target), (Target::Path(a), Target::Path(b)) if a == b)
    }

    pub(super) fn write(&self, text: &str) -> Result<()> {
        let write = || {
            let path = match &self.target {
                Target::Path(path) => path,
                Target::Output(output) => return output.try_clone()?.write_all(text.as_bytes()),
                Target::Special => return fs::write(&self.name, text),
            };
            let mut temporary = temporary(path)?;
            temporary.write_all(text.as_bytes())?;
            temporary.as_file().sync_all()?;
            temporary.persist(path).map(drop).map_err(io::Error::from)
        };
        write().with_context(|| failure(&self.name))
    }
}

/// Returns standard output or error, if it goes to `file`.
fn own_output(file: &Metadata) -> Option<File> {
    let (stdout, stderr) = (io::stdout(), io::stderr());
    let outputs = [stdout.as_fd(), stderr.as_fd()].map(|fd| fd.try_clone_to_owned());
    let is_same = |other: Metadata| (other.dev(), other.ino()) == (file.dev(), file.ino());
    let mut outputs = outputs.into_iter().flatten().map(File::from);
    outputs.find(|output| output.metadata().is_ok_and(is_same))
}

/// Creates a temporary file beside `path`, with the mode that `path` has or would get.
fn temporary(path: &Path) -> io::Result<NamedTempFile> {
    let mode = fs::metadata(path).map_or(Permissions::from_mode(0o666), |old| old.permissions());
    let temporary =
        tempfile::Builder::new().permissions(mode).tempfile_in(path.parent().unwrap_or(path));
    // The original error would name the temporary file.
    temporary.map_err(|error| error.kind().into())
}

fn failure(name: &Path) -> String {
    format!("cannot write {}", name.display())
}
