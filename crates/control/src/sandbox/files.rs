//! Files, folders, and watching them for changes.

use std::time::Duration;

use futures::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use sandgate_link::{
    Payload,
    calls::{
        Change, CopyIn, Entry, ListFolder, MadeFolder, MakeFolder, Move, PackFolder, PackSources,
        ReadChanges, ReadFile, Reading, Remove, Sources, Stat, UnpackFolder, Unpacked, Unwatch,
        Watch, WriteFile, Written,
    },
};

use super::handle::{Handle, Resend, Upload};
use crate::{Error, Result};

/// Well within the time after which the agent removes a watcher that nobody reads.
const POLL: Duration = Duration::from_secs(60);

impl Handle {
    pub async fn write_file(&self, call: WriteFile, content: Upload) -> Result<Written> {
        self.upload("write_file", call, Resend::Freely, content).await
    }

    pub async fn read_file(&self, call: ReadFile) -> Result<(Reading, Payload)> {
        self.exchange("read_file", call, Resend::Freely, Upload::None).await
    }

    pub async fn stat(&self, path: String) -> Result<Entry> {
        self.call("stat", Stat { path }, Resend::Freely).await
    }

    pub async fn list_folder(&self, path: String, depth: u32) -> Result<Vec<Entry>> {
        self.call("list_folder", ListFolder { path, depth }, Resend::Freely).await
    }

    pub async fn make_folder(&self, path: String, user: Option<String>) -> Result<MadeFolder> {
        self.call("make_folder", MakeFolder { path, user }, Resend::Freely).await
    }

    pub async fn rename(&self, from: String, to: String, user: Option<String>) -> Result<Entry> {
        let call = Move { once: self.once(None), from, to, user };
        self.call("move", call, Resend::WithId(|call| &mut call.once)).await
    }

    pub async fn remove(&self, path: String, recursive: bool) -> Result<()> {
        self.call("remove", Remove { path, recursive }, Resend::Freely).await
    }

    pub async fn pack_folder(&self, path: String) -> Result<Payload> {
        Ok(self.exchange("pack_folder", PackFolder { path }, Resend::Freely, Upload::None).await?.1)
    }

    pub async fn unpack_folder(&self, call: UnpackFolder, archive: Upload) -> Result<Unpacked> {
        self.upload("unpack_folder", call, Resend::Freely, archive).await
    }

    pub(crate) async fn pack_sources(&self, paths: Vec<String>) -> Result<(Sources, Payload)> {
        self.exchange("pack_folder", PackSources { paths }, Resend::Freely, Upload::None).await
    }

    pub(crate) async fn copy_in(&self, call: CopyIn, archive: Payload) -> Result<()> {
        self.upload("unpack_folder", call, Resend::Never, Upload::Stream(archive)).await
    }

    /// Starts a watcher for a caller who polls, and gives its name. See [`Watch`] for `describe`.
    pub async fn watch(&self, path: String, recursive: bool, describe: bool) -> Result<String> {
        let watcher = hex::encode(rand::random::<[u8; 8]>());
        let call = Watch { watcher: watcher.clone(), path, recursive, describe };
        self.call("watch", call, Resend::Freely).await?;
        Ok(watcher)
    }

    /// The changes since the last such call.
    pub async fn take_changes(&self, watcher: String) -> Result<Vec<Change>> {
        let call = ReadChanges { watcher, seen: None, wait: Duration::ZERO };
        self.call("read_changes", call, Resend::Never).await
    }

    pub async fn unwatch(&self, watcher: String) -> Result<()> {
        self.call("unwatch", Unwatch { watcher }, Resend::Freely).await
    }

    /// Every change from now on, also across a dropped link. Dropping the stream ends the watch.
    pub async fn follow_changes(
        &self,
        path: String,
        recursive: bool,
        describe: bool,
    ) -> Result<BoxStream<'static, Result<Change>>> {
        let name = self.watch(path, recursive, describe).await?;
        let watcher = Watcher { sandbox: self.clone(), name };
        let batches = stream::try_unfold((watcher, 0), async |(watcher, seen)| {
            let call = ReadChanges { watcher: watcher.name.clone(), seen: Some(seen), wait: POLL };
            let (changes, _) = watcher.sandbox.send(call, Resend::Freely, Upload::None).await?;
            let seen = seen + changes.len() as u64;
            Ok::<_, Error>(Some((stream::iter(changes).map(Ok), (watcher, seen))))
        });
        Ok(batches.try_flatten().boxed())
    }
}

struct Watcher {
    sandbox: Handle,
    name: String,
}

impl Drop for Watcher {
    fn drop(&mut self) {
        let (sandbox, watcher) = (self.sandbox.clone(), std::mem::take(&mut self.name));
        tokio::spawn(async move {
            sandbox.send(Unwatch { watcher }, Resend::Freely, Upload::None).await.ok();
        });
    }
}
