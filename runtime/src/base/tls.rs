//! What the users of rustls share.

use std::path::Path;
use std::sync::Arc;

use tokio_rustls::rustls::RootCertStore;
use tokio_rustls::rustls::crypto::{CryptoProvider, ring};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};

use crate::base::error::{Error, ErrorKind, Result};

/// The provider that the application has installed, or else ring, which the servers' clients use.
#[allow(deprecated, reason = "an application that wants post-quantum keys installs its own")]
pub(crate) fn provider() -> Arc<CryptoProvider> {
    CryptoProvider::get_default().cloned().unwrap_or_else(|| Arc::new(ring::default_provider()))
}

pub(crate) fn bad<E: std::fmt::Display>(path: &Path) -> impl Fn(E) -> Error + '_ {
    move |error| {
        Error::new(ErrorKind::Config, error)
            .within(format_args!("cannot use {} for TLS", path.display()))
    }
}

pub(crate) fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let all = CertificateDer::pem_file_iter(path).map_err(bad(path))?;
    let all: Vec<_> = all.collect::<Result<_, _>>().map_err(bad(path))?;
    if all.is_empty() { Err(bad(path)("it holds no certificate in PEM form")) } else { Ok(all) }
}

pub(crate) fn roots(path: &Path) -> Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    certificates(path)?.into_iter().try_for_each(|root| roots.add(root)).map_err(bad(path))?;
    Ok(roots)
}

pub(crate) fn key(path: &Path) -> Result<PrivateKeyDer<'static>> {
    PrivateKeyDer::from_pem_file(path).map_err(bad(path))
}
