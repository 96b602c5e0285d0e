//! Reaching the server.

use tokio_postgres::config::SslMode;
use tokio_postgres::{Client, Config, NoTls};
use tokio_postgres_rustls::MakeRustlsConnect;
use tokio_rustls::rustls::{ClientConfig, RootCertStore};

use super::session::judge;
use crate::base::config::Tls;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::failure::Failure;
use crate::base::tls;

fn tls_config(files: &Tls) -> Result<ClientConfig> {
    let system = || {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        Ok(roots)
    };
    let roots = files.ca.as_deref().map_or_else(system, tls::roots)?;
    let config =
        ClientConfig::builder_with_provider(tls::provider()).with_safe_default_protocol_versions();
    let config =
        config.map_err(|it| Error::new(ErrorKind::Config, it))?.with_root_certificates(roots);
    match (&files.certificate, &files.key) {
        (Some(chain), Some(key)) => config
            .with_client_auth_cert(tls::certificates(chain)?, tls::key(key)?)
            .map_err(tls::bad(key)),
        _ => Ok(config.with_no_client_auth()),
    }
}

pub(super) async fn connect(server: &Config, files: &Tls) -> Result<Client, Failure> {
    // The connection ends when its client is dropped, and its errors reach the client.
    if server.get_ssl_mode() == SslMode::Require {
        let tls = MakeRustlsConnect::new(tls_config(files).map_err(Failure::fatal)?);
        let (client, connection) = server.connect(tls).await.map_err(judge)?;
        tokio::spawn(connection);
        return Ok(client);
    }
    let (client, connection) = server.connect(NoTls).await.map_err(judge)?;
    tokio::spawn(connection);
    Ok(client)
}
