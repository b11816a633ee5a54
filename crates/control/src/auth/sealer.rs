//! Encrypts a snapshot's variables, so that whoever can read the database cannot read them.

use hmac::{Hmac, KeyInit, Mac};
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use sandgate_link::calls::Env;
use sandgate_model::SnapshotId;
use sha2::Sha256;

pub(crate) struct Sealer(Hmac<Sha256>);

impl Sealer {
    pub(crate) fn new(token_secret: &str) -> Self {
        Self(Hmac::new_from_slice(token_secret.as_bytes()).expect("a key may have any length"))
    }

    pub(crate) fn seal(&self, id: &SnapshotId, variables: &Env) -> String {
        let (nonce, mut text) =
            (rand::random(), serde_json::json!(variables).to_string().into_bytes());
        let sealed = self.key(id).seal_in_place_append_tag(
            Nonce::assume_unique_for_key(nonce),
            Aad::empty(),
            &mut text,
        );
        sealed.expect("variables are far below the cipher's limit");
        hex::encode([&nonce[..], &text].concat())
    }

    /// `None` if they were sealed with another secret, or for another snapshot.
    pub(crate) fn open(&self, id: &SnapshotId, sealed: &str) -> Option<Env> {
        let mut bytes = hex::decode(sealed).ok()?;
        let (nonce, text) = bytes.split_first_chunk_mut::<NONCE_LEN>()?;
        let text =
            self.key(id).open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::empty(), text);
        serde_json::from_slice(text.ok()?).ok()
    }

    fn key(&self, id: &SnapshotId) -> LessSafeKey {
        let key = self.0.clone().chain_update(format!("variables of {id}")).finalize().into_bytes();
        LessSafeKey::new(UnboundKey::new(&CHACHA20_POLY1305, &key).expect("the lengths agree"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn variables_open_only_for_their_snapshot_and_secret() {
        let (id, variables) = (SnapshotId::random(), Env::from([("A".into(), "b".into())]));
        let sealed = Sealer::new("secret").seal(&id, &variables);
        assert_eq!(Sealer::new("secret").open(&id, &sealed), Some(variables));
        assert_eq!(Sealer::new("another").open(&id, &sealed), None);
        assert_eq!(Sealer::new("secret").open(&SnapshotId::random(), &sealed), None);
    }
}
