//! Mutual TLS between nodes.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::net::TcpStream;
use tokio_rustls::rustls::pki_types::ServerName;
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::{ClientConfig, ServerConfig, version};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::base::codec;
use crate::base::config::Tls;
use crate::base::error::{Result, fail};
use crate::base::tls::{self, bad};
use crate::driver::frames::Stream;

/// Both ends, as they were made from files with this digest.
#[derive(Clone)]
struct Ends {
    digest: u64,
    connector: TlsConnector,
    acceptor: TlsAcceptor,
}

fn digest(files: &[PathBuf; 3]) -> u64 {
    codec::digest(&files.each_ref().map(|file| std::fs::read(file).ok()))
}

impl Ends {
    fn new(files @ [ca, certificate, key_file]: &[PathBuf; 3]) -> Result<Self> {
        let digest = digest(files);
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
        Ok(Self { digest, connector: Arc::new(client).into(), acceptor: Arc::new(server).into() })
    }
}

/// Makes connections private, if the settings ask for that.
pub(super) struct NodeTls(Option<([PathBuf; 3], Mutex<Ends>)>);

impl NodeTls {
    pub(super) fn new(tls: &Tls) -> Result<Self> {
        let files = match tls.clone() {
            Tls { ca: None, certificate: None, key: None } => return Ok(Self(None)),
            Tls { ca: Some(ca), certificate: Some(chain), key: Some(key) } => [ca, chain, key],
            _ => fail!(Config, "`cluster.tls` needs all of `ca`, `certificate` and `key`"),
        };
        let ends = Mutex::new(Ends::new(&files)?);
        Ok(Self(Some((files, ends))))
    }

    /// The ends for the files as they are now. Half way through a renewal, those that fitted last stay in use.
    fn ends(&self) -> Option<Ends> {
        let (files, ends) = self.0.as_ref()?;
        let (digest, mut ends) = (digest(files), ends.lock());
        if std::mem::replace(&mut ends.digest, digest) != digest {
            match Ends::new(files) {
                Ok(renewed) => {
                    *ends = renewed;
                    tracing::info!("the certificates of `cluster.tls` have been renewed");
                }
                Err(error) => tracing::warn!(%error, "the last certificates stay in use"),
            }
        }
        Some(ends.clone())
    }

    pub(super) fn is_on(&self) -> bool {
        self.0.is_some()
    }

    /// The other node's certificate must be for the host in `address`.
    pub(super) async fn connect(&self, stream: TcpStream, address: &str) -> io::Result<Stream> {
        stream.set_nodelay(true)?;
        let Some(Ends { connector, .. }) = self.ends() else { return Ok(Box::new(stream)) };
        let host = address.rsplit_once(':').map_or(address, |(host, _)| host);
        let name = ServerName::try_from(host.trim_matches(['[', ']']).to_owned());
        Ok(Box::new(connector.connect(name.map_err(io::Error::other)?, stream).await?))
    }

    pub(super) async fn accept(&self, stream: TcpStream) -> io::Result<Stream> {
        stream.set_nodelay(true)?;
        let Some(Ends { acceptor, .. }) = self.ends() else { return Ok(Box::new(stream)) };
        Ok(Box::new(acceptor.accept(stream).await?))
    }
}
