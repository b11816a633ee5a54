//! Tar archives and image layers.
//!
//! A *layer* is a tar archive of changes to the layers below it. It records a deletion as a
//! *whiteout*: an empty file with a special name.

mod changes;
#[cfg(feature = "decompress")]
mod decompress;
mod error;
mod layer;
mod listing;
mod pack;
mod pass;
mod read;
mod unpack;
mod walk;

pub use changes::Changes;
#[cfg(feature = "decompress")]
pub use decompress::{decompressed, is_compressed};
pub use error::{invalid, with_path};
pub use layer::RUNTIME_FILES;
pub use listing::{LayerIndex, Listing};
pub use pack::{Packer, append, blank_header};
pub use pass::PassStart;
pub use read::{read_entries, relative};
pub use unpack::Unpacker;
pub use walk::Walk;
