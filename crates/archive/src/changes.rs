//! Makes a layer of a sandbox's changes from the inside, where the overlay's own layers are out of sight.

use std::{
    collections::HashSet,
    fs::{self, Metadata},
    io::{self, BufRead, ErrorKind, Write},
    iter::Peekable,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use crate::{Listing, Packer, PassStart, listing::Stamp, with_path};

/// What counts as a change. All paths but `root` are relative to it.
pub struct Changes {
    pub root: PathBuf,
    pub since: PassStart,
    /// These count as neither changed nor deleted, and neither does their content.
    pub left_out: HashSet<PathBuf>,
    /// A folder whose content counts as changed whatever its times say.
    pub volume: Option<PathBuf>,
    /// The listing was made from these very files, so an unchanged folder need not be read again.
    pub trusts_listing: bool,
}

impl Changes {
    /// Writes the layer that turns the image into the files as they are now. `listing` is the image's,
    /// from [`Listing::encode`].
    pub fn pack(&self, listing: impl BufRead, output: impl Write) -> io::Result<()> {
        let mut comparison = Comparison {
            changes: self,
            listed: Listing::decode(listing).peekable(),
            pending: Vec::new(),
            unwritten: Vec::new(),
            packer: Packer::new(output),
        };
        comparison.enter(Path::new(""))?;
        while comparison.advance()? {}
        comparison.packer.finish()
    }

    fn is_unchanged(&self, name: &Path, file: &Metadata) -> bool {
        let ctime = (file.ctime(), file.ctime_nsec());
        self.since.is_unchanged(name.file_name().unwrap_or_default(), ctime)
            && self.volume.as_ref().is_none_or(|volume| !name.starts_with(volume))
    }
}

/// Goes through the listing and the real files side by side. Both are in the same order.
struct Comparison<'a, L: Iterator, W: Write> {
    changes: &'a Changes,
    listed: Peekable<L>,
    /// The real names that are still to come, last first.
    pending: Vec<PathBuf>,
    /// The unchanged folders above the current name. They go into the layer only if something in them does.
    unwritten: Vec<(PathBuf, Metadata)>,
    packer: Packer<W>,
}

impl<L: Iterator<Item = io::Result<(PathBuf, Stamp)>>, W: Write> Comparison<'_, L, W> {
    /// Deals with the next name. Returns false if there is none.
    fn advance(&mut self) -> io::Result<bool> {
        let next_real = self.pending.last();
        let comes_first = |listed: &L::Item| {
            listed.as_ref().ok().zip(next_real).is_none_or(|((listed, _), real)| listed <= real)
        };
        let (name, stamp) = match self.listed.next_if(comes_first).transpose()? {
            Some((name, stamp)) => {
                self.pending.pop_if(|real| *real == name);
                (name, Some(stamp))
            }
            None => match self.pending.pop() {
                Some(name) => (name, None),
                None => return Ok(false),
            },
        };
        self.unwritten.retain(|(folder, _)| name.starts_with(folder));
        if self.changes.left_out.contains(&name) || !self.compare(&name, stamp)? {
            let is_below = |it: &L::Item| it.as_ref().is_ok_and(|(it, _)| it.starts_with(&name));
            while self.listed.next_if(is_below).is_some() {}
        }
        Ok(true)
    }

    /// Returns whether `name` is a folder whose content is compared next.
    fn compare(&mut self, name: &Path, stamp: Option<Stamp>) -> io::Result<bool> {
        let path = self.changes.root.join(name);
        let file = match fs::symlink_metadata(&path) {
            Ok(file) => file,
            Err(error) if is_gone(&error) && stamp.is_none() => return Ok(false),
            Err(error) if is_gone(&error) => {
                self.write_parents()?;
                return self.packer.add_whiteout(name).map(|()| false);
            }
            // The folder above was not read, and cannot be.
            Err(error)
                if error.kind() == ErrorKind::PermissionDenied && self.changes.trusts_listing =>
            {
                return Ok(false);
            }
            Err(error) => return Err(with_path(&path, error)),
        };
        // A renamed folder's content keeps its times, so the stamp is compared too.
        let is_unchanged = stamp.is_some_and(|stamp| stamp.matches(&file))
            && self.changes.is_unchanged(name, &file);
        if !is_unchanged {
            self.write_parents()?;
            self.packer.add_to_layer(&path, name, &file)?;
        }
        if !file.is_dir() {
            return Ok(false);
        }
        self.unwritten.extend(is_unchanged.then(|| (name.to_owned(), file)));
        // This holds only if no folder above has changed, since one of those may have been renamed.
        if self.changes.trusts_listing && self.unwritten.len() == name.iter().count() {
            return Ok(true);
        }
        match self.enter(name) {
            // The workload has the same rights as this process, so it has changed nothing in there.
            Err(error) if error.kind() == ErrorKind::PermissionDenied && is_unchanged => Ok(false),
            Err(error) if !is_gone(&error) => Err(with_path(&path, error)),
            _ => Ok(true),
        }
    }

    fn enter(&mut self, folder: &Path) -> io::Result<()> {
        let children = fs::read_dir(self.changes.root.join(folder))?;
        let mut names = children.map(|it| Ok(it?.file_name())).collect::<io::Result<Vec<_>>>()?;
        names.sort_unstable();
        names.dedup();
        self.pending.extend(names.iter().rev().map(|name| folder.join(name)));
        Ok(())
    }

    fn write_parents(&mut self) -> io::Result<()> {
        let root = &self.changes.root;
        let mut folders = self.unwritten.drain(..);
        folders.try_for_each(|(name, folder)| self.packer.add(&root.join(&name), &name, &folder))
    }
}

fn is_gone(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory)
}

#[cfg(test)]
mod tests {
    use std::{thread::sleep, time::Duration};

    use super::*;
    use crate::{LayerIndex, read_entries};

    fn layer(root: &Path, since: PassStart, listing: &Listing) -> Vec<u8> {
        let left_out = HashSet::from(["mount".into()]);
        let (changes, mut tar) = (
            Changes { root: root.into(), since, left_out, volume: None, trusts_listing: false },
            vec![],
        );
        changes.pack(&listing.encode()[..], &mut tar).unwrap();
        tar
    }

    #[test]
    fn a_layer_has_what_changed_with_its_parents_and_a_whiteout_for_what_is_gone() {
        let root = tempfile::tempdir().unwrap();
        let at = |name: &str| root.path().join(name);
        for name in ["a/b/kept", "a/b/edited", "a-b/gone/deep", "a.b/kept", "old/x", "mount/x"] {
            fs::create_dir_all(at(name).parent().unwrap()).unwrap();
            fs::write(at(name), name).unwrap();
        }
        let mut listing = Listing::default();
        let image = layer(root.path(), PassStart::default(), &listing);
        listing.apply(&LayerIndex::read(&image[..]).unwrap()).unwrap();
        // The coarse clock must move on.
        sleep(Duration::from_millis(30));
        let since = PassStart::now([]);

        fs::write(at("a/b/edited"), "new").unwrap();
        fs::remove_dir_all(at("a-b/gone")).unwrap();
        fs::rename(at("old"), at("new")).unwrap();
        fs::write(at("mount/y"), "").unwrap();
        let mut names = Vec::new();
        read_entries(&layer(root.path(), since, &listing)[..], |entry| {
            names.push(entry.path()?.display().to_string());
            Ok(())
        })
        .unwrap();
        assert_eq!(
            names,
            ["a", "a/b", "a/b/edited", "a-b", "a-b/.wh.gone", "new", "new/x", ".wh.old"]
        );
    }
}
