//! A gateway that ends TLS itself.

use std::{fs, os::unix::fs::symlink, path::Path, time::Duration};

use rcgen::generate_simple_self_signed;
use reqwest::{Certificate, Method};
use sandgate_harness::{Client, Gateway, Reply, eventually, json, within};
use tokio::{io::AsyncReadExt, net::TcpStream};

struct Pair {
    certificate: String,
    key: String,
}

impl Pair {
    fn new() -> Self {
        let made = generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
        Self { certificate: made.cert.pem(), key: made.signing_key.serialize_pem() }
    }

    /// Puts the files in `folder/current`, which is a link that is replaced, as in a pod.
    fn install(&self, folder: &Path) {
        let version = folder.join(format!("{:08x}", rand::random::<u32>()));
        fs::create_dir(&version).unwrap();
        fs::write(version.join("tls.crt"), &self.certificate).unwrap();
        fs::write(version.join("tls.key"), &self.key).unwrap();
        symlink(version, folder.join("next")).unwrap();
        fs::rename(folder.join("next"), folder.join("current")).unwrap();
    }

    /// A client that trusts this certificate alone.
    fn client(&self, gateway: &Gateway) -> Client {
        Client::trusting(&gateway.url, Certificate::from_pem(self.certificate.as_bytes()).ok())
    }
}

fn variables(gateway: &Gateway) -> [(&'static str, String); 2] {
    [("SANDGATE_TLS_CERT", "tls.crt"), ("SANDGATE_TLS_KEY", "tls.key")]
        .map(|(name, file)| (name, format!("{}/current/{file}", gateway.folder().display())))
}

fn replica_with_tls(plain: &Gateway, pair: &Pair, config: &str) -> Gateway {
    pair.install(&plain.folder());
    plain.replica_with(|builder| {
        variables(plain).iter().fold(builder.config(config), |it, (name, file)| it.env(name, file))
    })
}

async fn answers(client: &Client) -> bool {
    client.request(Method::GET, "/health").send().await.is_ok_and(|it| it.status() == 200)
}

#[tokio::test]
async fn sandboxes_work_over_tls_and_a_plain_request_is_told_so() {
    let (plain, pair) = (Gateway::start().await, Pair::new());
    let as_saved_on_windows = |text: &str| format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let saved = Pair {
        certificate: as_saved_on_windows(&pair.certificate),
        key: as_saved_on_windows(&pair.key),
    };
    let gateway = replica_with_tls(&plain, &saved, "");
    let client = pair.client(&gateway);

    let sandbox = client.sandbox().await;
    let content = Vec::from_iter((0..3_000_000u32).map(|n| (n % 251) as u8));
    sandbox.write("/tmp/file", content.clone()).await.ok();
    assert!(sandbox.read("/tmp/file").await.bytes == content);
    assert_eq!(sandbox.sh("echo hi").await, "hi");
    // The dashboard's own requests.
    Reply::to(client.request(Method::GET, "/v1/sandboxes").header("Origin", &gateway.url))
        .await
        .ok();

    let without_tls = Client::new(&gateway.url.replace("https:", "http:"));
    let refusal = without_tls.post("/v1/sandboxes", json!({})).await;
    assert_eq!((refusal.status, refusal.text().contains("https://")), (400, true));
}

#[tokio::test]
async fn a_renewed_certificate_is_used_and_a_broken_one_is_not() {
    let (plain, old, new) = (Gateway::start().await, Pair::new(), Pair::new());
    let gateway = replica_with_tls(&plain, &old, "");

    Pair { certificate: new.certificate.clone(), key: old.key.clone() }.install(&plain.folder());
    eventually("the mismatch is logged", async || gateway.log().contains("does not belong")).await;
    assert!(answers(&old.client(&gateway)).await);

    new.install(&plain.folder());
    eventually("the new one is in use", async || answers(&new.client(&gateway)).await).await;
    assert!(!answers(&old.client(&gateway)).await);
}

#[tokio::test]
async fn a_client_that_never_shakes_hands_loses_its_connection() {
    let (plain, pair) = (Gateway::start().await, Pair::new());
    let gateway = replica_with_tls(&plain, &pair, "[limits]\nheader_timeout_s = 1");

    let mut silent = TcpStream::connect(gateway.url.trim_start_matches("https://")).await.unwrap();
    assert!(answers(&pair.client(&gateway)).await);
    let read = within(Duration::from_secs(60), "it is closed", silent.read(&mut [0])).await;
    assert_eq!(read.unwrap(), 0);
}

#[tokio::test]
async fn files_that_cannot_work_are_refused_with_the_cause() {
    let (gateway, Pair { certificate, key }) = (Gateway::start().await, Pair::new());
    let refusal = |variables: &[(&str, String)]| {
        let refused = gateway.cli(&["serve"]).envs(variables.to_vec()).output().unwrap();
        assert!(!refused.status.success());
        String::from_utf8(refused.stderr).unwrap()
    };
    assert!(refusal(&variables(&gateway)).contains("tls.crt: No such file"));
    assert!(refusal(&variables(&gateway)[..1]).contains("--tls-key"));

    let encrypted = key.replace("PRIVATE KEY", "ENCRYPTED PRIVATE KEY");
    for (certificate, key, cause) in [
        (&key, &certificate, "tls.crt holds no certificate"),
        (&certificate, &encrypted, "tls.key holds no unencrypted private key"),
        (&certificate, &Pair::new().key, "does not belong"),
    ] {
        Pair { certificate: certificate.clone(), key: key.clone() }.install(&gateway.folder());
        let message = refusal(&variables(&gateway));
        assert!(message.contains(cause), "{message}");
    }
}
