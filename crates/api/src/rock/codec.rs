//! Decodes a file's bytes to text, as ROCK's Python server does.

use std::borrow::Cow;

use encoding_rs::Encoding;
use serde::Deserialize;
use utoipa::ToSchema;

use crate::text::escaped;

/// How to handle bytes that are invalid in the encoding. The names are those of Python's error handlers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
#[schema(as = rock::BadBytes)]
pub(super) enum BadBytes {
    #[default]
    Strict,
    Replace,
    Ignore,
    BackslashReplace,
}

/// An encoding, by Python's name for it.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(try_from = "String")]
pub(super) enum Codec {
    #[default]
    Utf8,
    /// `Latin1` and `Ascii` are handled here, because `encoding_rs` treats both as windows-1252.
    Latin1,
    Ascii,
    /// Python's `utf-8-sig` and `utf-16`, which consume a byte order mark.
    Marked(&'static Encoding),
    Other(&'static Encoding),
}

#[derive(Debug, thiserror::Error)]
pub(super) enum TextError {
    #[error("unknown encoding `{0}`")]
    UnknownEncoding(String),
    #[error(
        "the file is not valid text in this encoding; set `encoding` or `errors`, or fetch its bytes through /v1"
    )]
    Malformed,
    #[error("with this encoding, `errors` must be `replace` to pass over the file's bad bytes")]
    UnsupportedHandler,
}

impl TryFrom<String> for Codec {
    type Error = TextError;

    fn try_from(name: String) -> Result<Self, TextError> {
        let label = name.trim().to_ascii_lowercase().replace('_', "-");
        Ok(match label.as_str() {
            "utf-8" | "utf8" => Self::Utf8,
            "latin-1" | "latin1" | "l1" | "iso-8859-1" | "iso8859-1" => Self::Latin1,
            "ascii" | "us-ascii" => Self::Ascii,
            "utf-8-sig" => Self::Marked(encoding_rs::UTF_8),
            "utf-16" => Self::Marked(encoding_rs::UTF_16LE),
            _ => Self::Other(
                Encoding::for_label_no_replacement(label.replace("16-", "16").as_bytes())
                    .ok_or(TextError::UnknownEncoding(name))?,
            ),
        })
    }
}

impl Codec {
    pub(super) fn decode(self, bytes: &[u8], bad_bytes: BadBytes) -> Result<String, TextError> {
        let (text, had_errors): (Cow<str>, bool) = match (self, bad_bytes) {
            (Self::Utf8, BadBytes::Ignore) => {
                return Ok(bytes.utf8_chunks().map(|chunk| chunk.valid()).collect());
            }
            (Self::Utf8, BadBytes::BackslashReplace) => return Ok(escaped(bytes)),
            (Self::Utf8, _) => encoding_rs::UTF_8.decode_without_bom_handling(bytes),
            (Self::Latin1, _) => (encoding_rs::mem::decode_latin1(bytes), false),
            (Self::Ascii, _) => {
                let text = encoding_rs::mem::decode_latin1(bytes);
                (text.replace(|c: char| !c.is_ascii(), "\u{fffd}").into(), !bytes.is_ascii())
            }
            (Self::Marked(encoding), _) => {
                let (text, _, had_errors) = encoding.decode(bytes);
                (text, had_errors)
            }
            (Self::Other(encoding), _) => encoding.decode_without_bom_handling(bytes),
        };
        match bad_bytes {
            BadBytes::Strict if had_errors => Err(TextError::Malformed),
            BadBytes::Ignore | BadBytes::BackslashReplace if had_errors => {
                Err(TextError::UnsupportedHandler)
            }
            _ => Ok(text.into_owned()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decode(name: &str, bytes: &[u8], bad_bytes: BadBytes) -> Result<String, TextError> {
        Codec::try_from(name.to_owned())?.decode(bytes, bad_bytes)
    }

    #[test]
    fn files_decode_as_python_decodes_them() {
        use BadBytes::*;
        let cases: [(&str, &[u8], BadBytes, &str); 10] = [
            ("UTF_8", b"\xef\xbb\xbfa\r\n", Strict, "\u{feff}a\r\n"),
            ("utf-8-sig", b"\xef\xbb\xbfa", Strict, "a"),
            ("utf-8", b"a\xffb", Replace, "a\u{fffd}b"),
            ("utf-8", b"a\xffb", Ignore, "ab"),
            ("utf-8", b"a\xffb", BackslashReplace, "a\\xffb"),
            ("latin-1", b"\x80\xff", Strict, "\u{80}ÿ"),
            ("cp1252", b"\x80", Strict, "€"),
            ("gbk", b"\xca\xc0", Strict, "世"),
            ("utf-16", b"\xfe\xff\0a", Strict, "a"),
            ("utf_16_le", b"a\0", Strict, "a"),
        ];
        for (name, bytes, bad_bytes, text) in cases {
            assert_eq!(decode(name, bytes, bad_bytes).unwrap(), text, "{name}");
        }
        assert!(matches!(decode("utf-8", b"\xff", Strict), Err(TextError::Malformed)));
        assert!(matches!(decode("ascii", "é".as_bytes(), Strict), Err(TextError::Malformed)));
        assert!(matches!(decode("klingon", b"", Strict), Err(TextError::UnknownEncoding(_))));
    }
}
