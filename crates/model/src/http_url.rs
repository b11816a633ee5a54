//! The address of an HTTP service.

use std::{ops::Deref, str::FromStr};

use serde::Deserialize;
use url::Url;

#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct HttpUrl(Url);

#[derive(Debug, thiserror::Error)]
#[error("expected a URL that begins with http:// or https://")]
pub struct InvalidUrl;

impl HttpUrl {
    /// Appends the segments to the URL's path, escaping each.
    pub fn join<'a>(&self, path: impl IntoIterator<Item = &'a str>) -> Url {
        let mut url = self.0.clone();
        url.path_segments_mut().expect("an HTTP URL has a path").pop_if_empty().extend(path);
        url
    }
}

impl Deref for HttpUrl {
    type Target = Url;

    fn deref(&self) -> &Url {
        &self.0
    }
}

impl FromStr for HttpUrl {
    type Err = InvalidUrl;

    fn from_str(text: &str) -> Result<Self, InvalidUrl> {
        let url = Url::parse(text).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
        url.map(Self).ok_or(InvalidUrl)
    }
}

impl TryFrom<String> for HttpUrl {
    type Error = InvalidUrl;

    fn try_from(text: String) -> Result<Self, InvalidUrl> {
        text.parse()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_segment_stays_one_whether_or_not_the_base_ends_in_a_slash() {
        for base in ["https://a.test/api", " https://a.test/api/\r\n"] {
            let joined = base.parse::<HttpUrl>().unwrap().join(["v1", "a/b?c"]);
            assert_eq!(joined.as_str(), "https://a.test/api/v1/a%2Fb%3Fc");
        }
        assert!("localhost:8080".parse::<HttpUrl>().is_err());
    }
}
