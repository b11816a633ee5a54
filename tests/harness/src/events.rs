//! A reader of server-sent events.

use reqwest::{RequestBuilder, Response};

use crate::Value;

pub struct Events {
    response: Response,
    unread: Vec<u8>,
}

#[derive(Debug)]
pub struct Event {
    pub name: String,
    pub id: String,
    pub data: Value,
}

impl Events {
    pub async fn open(request: RequestBuilder) -> Self {
        let response = request.send().await.unwrap();
        assert_eq!(response.status(), 200, "{:?}", response.text().await);
        Self { response, unread: Vec::new() }
    }

    pub async fn next(&mut self) -> Event {
        loop {
            let text = String::from_utf8_lossy(&self.unread);
            let Some((block, _)) = text.split_once("\n\n") else {
                let chunk = self.response.chunk().await.unwrap().expect("another event");
                self.unread.extend_from_slice(&chunk);
                continue;
            };
            let field = |name| block.lines().find_map(|line| line.strip_prefix(name));
            let event = field("event: ").map(|name| Event {
                name: name.to_owned(),
                id: field("id: ").unwrap_or_default().to_owned(),
                data: serde_json::from_str(field("data: ").unwrap()).unwrap(),
            });
            self.unread.drain(..block.len() + 2);
            if let Some(event) = event {
                return event;
            }
        }
    }

    /// Reads output until it contains `end`. Returns the output and the id of the last event read.
    pub async fn stdout_until(&mut self, end: &str) -> (String, String) {
        let mut text = String::new();
        loop {
            let event = self.next().await;
            assert_eq!(event.name, "stdout", "{event:?} came after {text:.2000}");
            let piece = event.data["data"].as_str().unwrap();
            let recent = text.floor_char_boundary(text.len().saturating_sub(end.len()));
            text += piece;
            if text[recent..].contains(end) {
                return (text, event.id);
            }
        }
    }
}
