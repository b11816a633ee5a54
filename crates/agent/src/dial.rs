//! The `dial-kubernetes` subcommand, with which the gateway tests a pod's network.

use std::{
    env,
    error::Error,
    net::{SocketAddr, TcpStream},
    time::Duration,
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);

/// Prints whether a TCP connection to the API server's Service can be opened. The kubelet gives
/// every container that Service's address.
pub(crate) fn kubernetes() -> Result<(), Box<dyn Error>> {
    let host = env::var("KUBERNETES_SERVICE_HOST")?.parse()?;
    let port = env::var("KUBERNETES_SERVICE_PORT")?.parse()?;
    let connection = TcpStream::connect_timeout(&SocketAddr::new(host, port), CONNECT_TIMEOUT);
    println!("{}", connection.is_ok());
    Ok(())
}
