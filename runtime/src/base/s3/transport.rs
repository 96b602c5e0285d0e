//! The HTTP layer under the S3 client: how long a request may take, and listings with odd keys.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use futures::StreamExt;
use futures::future::BoxFuture;
use object_store::ClientOptions;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService,
    ReqwestConnector,
};
use object_store::path::Path;
use tokio::time::timeout;

use crate::base::error::excerpt;

/// An upload is given the time that it would take at this many bytes a second.
const SLOWEST_RATE: u64 = 16 << 10;

/// Makes clients that give up on a server which is silent for so long, and not on a transfer that moves.
#[derive(Debug)]
pub(super) struct Transport(pub(super) Duration);

impl HttpConnector for Transport {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        let inner =
            ReqwestConnector::default().connect(&options.clone().with_timeout_disabled())?;
        Ok(HttpClient::new(Service { inner, silence: self.0, timeouts: AtomicU32::new(0) }))
    }
}

#[derive(Debug)]
struct Service {
    inner: HttpClient,
    silence: Duration,
    /// How many uploads have run out of time. An upload's progress cannot be seen, so each of those
    /// doubles the time of the next.
    timeouts: AtomicU32,
}

impl Service {
    async fn exchange(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let late = |error| HttpError::new(HttpErrorKind::Timeout, error);
        let is_listing = request.uri().query().is_some_and(|it| it.contains("list-type=2"));
        let sending =
            Duration::from_secs((request.body().content_length() as u64 / SLOWEST_RATE).min(600));
        let wait_limit = self.silence + sending * (1 << self.timeouts.load(Relaxed).min(6));
        let response = timeout(wait_limit, self.inner.execute(request)).await;
        if response.is_err() && !sending.is_zero() {
            self.timeouts.fetch_add(1, Relaxed);
        }
        let (head, body) = response.map_err(late)??.into_parts();
        let (mut pieces, mut body) = (body.bytes_stream(), Vec::new());
        while let Some(piece) = timeout(self.silence, pieces.next()).await.map_err(late)? {
            body.extend_from_slice(&piece?);
        }
        if let Some(listing) = str::from_utf8(&body).ok().filter(|_| is_listing) {
            let listing = without_odd_keys(listing, ["<Contents>", "</Contents>", "<Key>"]);
            body =
                without_odd_keys(&listing, ["<CommonPrefixes>", "</CommonPrefixes>", "<Prefix>"])
                    .into();
        }
        Ok(HttpResponse::from_parts(head, body.into()))
    }
}

impl HttpService for Service {
    fn call<'a, 'b>(
        &'a self,
        request: HttpRequest,
    ) -> BoxFuture<'b, Result<HttpResponse, HttpError>>
    where
        'a: 'b,
        Self: 'b,
    {
        Box::pin(self.exchange(request))
    }
}

/// `listing` without the elements whose key the client cannot name, as `in//a.json`. One of those would
/// make it refuse them all.
fn without_odd_keys(listing: &str, [open, close, key]: [&str; 3]) -> String {
    let mut elements = listing.split(open);
    let mut kept = elements.next().unwrap_or_default().to_owned();
    for element in elements {
        let name = element.split_once(key).and_then(|(_, rest)| rest.split('<').next());
        match name.filter(|name| Path::parse(name).is_err()) {
            Some(name) => {
                tracing::warn!(
                    "{:?} in the bucket is no valid path, and is passed over; rename it",
                    excerpt(name, 300)
                );
                kept += element.split_once(close).map_or("", |(_, rest)| rest);
            }
            None => kept.extend([open, element]),
        }
    }
    kept
}
