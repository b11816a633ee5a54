//! Lists the cache's images under their names, and removes them on request.

use std::{
    collections::{BTreeMap, HashMap},
    ffi::OsString,
    fs::{self, File},
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use sandgate_model::ByteSize;

use super::{
    cache::{Cache, IMPORTED, LABELS, NAMES, RECORDS, ScratchFolder},
    error::Result,
    evict::Candidate,
};
use crate::{
    Audience, CachedImage,
    local::storage::{children, if_present, size_of},
};

/// The files that name one record.
#[derive(Default)]
struct Links {
    imported: Vec<PathBuf>,
    /// By the audience's file name.
    pulled: BTreeMap<OsString, Vec<PathBuf>>,
}

impl Cache {
    pub(super) fn list(&self, known: &[Audience]) -> Result<Vec<CachedImage>> {
        let _exclusive = self.lock(File::lock)?;
        let (mut links_by_inode, mut images) = (self.links()?, Vec::new());
        let audiences: HashMap<OsString, _> =
            known.iter().map(|it| (it.file_name().into(), it)).collect();
        for record in children(&self.folder.join(RECORDS))? {
            let record = Candidate::read(record)?;
            let Links { imported, pulled } =
                links_by_inode.remove(&record.inode).unwrap_or_default();
            let unnamed = CachedImage {
                id: format!("sha256:{}", record.path.file_name().unwrap_or_default().display()),
                names: Vec::new(),
                audience: None,
                is_imported: false,
                size: record.layers.iter().map(|layer| size_of(&self.layer(layer))).sum(),
                last_used: record.last_used.try_into().unwrap_or_default(),
                is_in_use: record.holders > imported.len() as u64,
                links: Vec::new(),
            };
            images.extend((imported.is_empty() && pulled.is_empty()).then(|| unnamed.clone()));
            images.extend(imported.into_iter().map(|link| CachedImage {
                names: Vec::from_iter(self.label_of(&link)),
                audience: Some(Audience::Everyone),
                is_imported: true,
                links: vec![link],
                ..unnamed.clone()
            }));
            images.extend(pulled.into_iter().map(|(audience, links)| {
                let mut names =
                    Vec::from_iter(links.iter().filter_map(|it| self.label_of(it.parent()?)));
                names.sort_by_key(|name| (name.contains('@'), name.clone()));
                let audience = audiences.get(&audience).map(|&it| it.clone());
                CachedImage { names, audience, links, ..unnamed.clone() }
            }));
        }
        Ok(images)
    }

    /// Returns the folder with what can now be deleted, if there is anything.
    pub(super) fn remove(&self, image: &CachedImage) -> Result<Option<ScratchFolder>> {
        image.links.iter().try_for_each(|link| if_present(fs::remove_file(link)).map(drop))?;
        let record = self.folder.join(RECORDS).join(image.id.trim_start_matches("sha256:"));
        match if_present(record.metadata())? {
            Some(found) if !self.links()?.contains_key(&found.ino()) => {
                self.move_to_trash(ByteSize(u64::MAX), Some(&record)).map(Some)
            }
            _ => Ok(None),
        }
    }

    /// By the record's inode, which is all that an import's hard link shares with it.
    fn links(&self) -> io::Result<HashMap<u64, Links>> {
        let mut all = HashMap::<_, Links>::new();
        for link in children(&self.folder.join(IMPORTED))? {
            if let Some(record) = if_present(link.metadata())? {
                all.entry(record.ino()).or_default().imported.push(link);
            }
        }
        for name in children(&self.folder.join(NAMES))? {
            for link in if_present(children(&name))?.unwrap_or_default() {
                if let (Some(record), Some(audience)) =
                    (if_present(link.metadata())?, link.file_name())
                {
                    all.entry(record.ino())
                        .or_default()
                        .pulled
                        .entry(audience.into())
                        .or_default()
                        .push(link);
                }
            }
        }
        Ok(all)
    }

    fn label_of(&self, name: &Path) -> Option<String> {
        fs::read_to_string(self.folder.join(LABELS).join(name.file_name()?)).ok()
    }
}
