//! Mutual TLS between nodes.

use std::io;
use std::sync::Arc;

use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::rustls::pki_types::ServerName;
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::{ClientConfig, ServerConfig, version};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::base::config::Tls;
use crate::base::error::{Result, fail};
use crate::base::tls::{self, bad};

pub(super) trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Duplex for T {}

pub(super) type Stream = Box<dyn Duplex>;

/// Makes connections private, if the settings ask for that.
pub(super) struct NodeTls(Option<(TlsConnector, TlsAcceptor)>);

impl NodeTls {
    pub(super) fn new(tls: &Tls) -> Result<Self> {
        let (ca, certificate, key_file) = match (&tls.ca, &tls.certificate, &tls.key) {
            (None, None, None) => return Ok(Self(None)),
            (Some(ca), Some(certificate), Some(key)) => (ca, certificate, key),
            _ => fail!(Config, "`cluster.tls` needs all of `ca`, `certificate` and `key`"),
        };
        let (roots, provider) = (Arc::new(tls::roots(ca)?), tls::provider());
        let (chain, key) = (tls::certificates(certificate)?, tls::key(key_file)?);
        let verifier = WebPkiClientVerifier::builder_with_provider(roots.clone(), provider.clone());
        let verifier = verifier.build().map_err(bad(ca))?;

        let client = ClientConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&[&version::TLS13])
            .and_then(|it| {
                it.with_root_certificates(roots)
                    .with_client_auth_cert(chain.clone(), key.clone_key())
            })
            .map_err(bad(key_file))?;
        let server = ServerConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&version::TLS13])
            .and_then(|it| it.with_client_cert_verifier(verifier).with_single_cert(chain, key))
            .map_err(bad(key_file))?;
        Ok(Self(Some((Arc::new(client).into(), Arc::new(server).into()))))
    }

    pub(super) fn is_on(&self) -> bool {
        self.0.is_some()
    }

    /// The other node's certificate must be for the host in `address`.
    pub(super) async fn connect(&self, stream: TcpStream, address: &str) -> io::Result<Stream> {
        stream.set_nodelay(true)?;
        let Some((connector, _)) = &self.0 else { return Ok(Box::new(stream)) };
        let host = address.rsplit_once(':').map_or(address, |(host, _)| host);
        let name = ServerName::try_from(host.trim_matches(['[', ']']).to_owned());
        Ok(Box::new(connector.connect(name.map_err(io::Error::other)?, stream).await?))
    }

    pub(super) async fn accept(&self, stream: TcpStream) -> io::Result<Stream> {
        stream.set_nodelay(true)?;
        let Some((_, acceptor)) = &self.0 else { return Ok(Box::new(stream)) };
        Ok(Box::new(acceptor.accept(stream).await?))
    }
}
