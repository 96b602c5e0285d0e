//! Avro as Confluent frames it: a zero byte, the id of a schema in a registry, and the value.

mod reading;
mod schemas;
mod writing;

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use apache_avro::Schema;
use apache_avro::reader::datum::GenericDatumReader;
use apache_avro::types::Value as AvroValue;
use apache_avro::writer::datum::GenericDatumWriter;
use parking_lot::{Mutex, RwLock};
use reqwest::{Method, StatusCode, Url};
use serde_json::{Value, json};

use self::reading::Resolver;
use self::schemas::Names;
use super::{Format, Loading, Misfit};
use crate::base::data::Data;
use crate::base::error::{Error, ErrorKind, Result, excerpt, fail};
use crate::base::failure::Failure;

/// The registry's code for a schema that it does not have.
const NO_SUCH_SCHEMA: u64 = 40403;

/// A replica of the registry may lag, so a schema that it lacks is asked for during so long. After one
/// has not come, others get a tenth of that for a minute, so that a run of junk cannot stall the job.
const LONGEST_LAG: Duration = Duration::from_secs(10);

/// Avro in Confluent's framing, with a schema registry.
///
/// A message is read with the schema that it names. If the registry still lacks that after 10 s, the
/// message is a poison record. A registry that is down is waited for. Schemas that refer to other subjects
/// are not supported.
///
/// Times and dates of any unit are converted from and to a [`Timestamp`](crate::Timestamp) or text, and
/// decimals from and to text or numbers. A union of records is an enum whose variants have their names.
/// A record with a field that the schema lacks, or an integer, decimal or time that would be rounded, is a poison record.
///
/// ```
/// use standfast::format::Avro;
///
/// let schema = r#"{"type": "record", "name": "Click", "fields": [{"name": "user", "type": "long"}]}"#;
/// let avro = Avro::new("http://localhost:8081")?.schema("clicks-value", schema)?;
/// # Ok::<(), standfast::Error>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct Avro {
    registry: Url,
    login: Option<(String, String)>,
    own: Option<Arc<Own>>,
    /// An id's schema never changes.
    known: Arc<RwLock<HashMap<u32, Result<Schema, String>>>>,
    /// The ids that were given up on within the last minute, and when.
    missing: Arc<Mutex<HashMap<u32, Instant>>>,
}

struct Own {
    subject: String,
    text: String,
    schema: Schema,
    id: OnceLock<u32>,
}

impl Avro {
    /// A format with the registry at this `http://` or `https://` URL.
    pub fn new(registry: &str) -> Result<Self> {
        let is_web =
            |url: &Url| matches!(url.scheme(), "http" | "https") && url.password().is_none();
        let Some(registry) = Url::parse(registry).ok().filter(is_web) else {
            fail!(
                Config,
                "a schema registry needs a URL like http://localhost:8081; give a password to `login`"
            );
        };
        Ok(Self {
            registry,
            login: None,
            own: None,
            known: Arc::default(),
            missing: Arc::default(),
        })
    }

    /// Logs in to the registry, by basic authentication.
    pub fn login(self, user: &str, password: &str) -> Self {
        Self { login: Some((user.to_owned(), password.to_owned())), ..self }
    }

    /// The records' own schema. A sink needs it, and registers it under `subject`, which is usually
    /// `TOPIC-value`. A source resolves each message to it, so that new fields get their defaults.
    pub fn schema(self, subject: &str, schema: &str) -> Result<Self> {
        let invalid =
            |error| Error::new(ErrorKind::Config, error).within("the Avro schema is not valid");
        if matches!(subject, "" | "." | "..") {
            fail!(Config, "`{subject}` cannot be the subject of a schema");
        }
        let (subject, text) = (subject.to_owned(), schema.to_owned());
        let own = Own {
            subject,
            text,
            schema: Schema::parse_str(schema).map_err(invalid)?,
            id: OnceLock::new(),
        };
        Ok(Self { own: Some(Arc::new(own)), ..self })
    }

    /// The registry's answer, unless that is that it has no such schema.
    async fn call(&self, path: &[&str], body: Option<Value>) -> Result<Option<Value>, Failure> {
        let mut url = self.registry.clone();
        url.path_segments_mut()
            .map_err(|()| Failure::fatal("its URL has no path"))?
            .pop_if_empty()
            .extend(path);
        // Calls are rare, and a client is tied to the runtime of the thread that first used it.
        let client = reqwest::Client::builder().timeout(Duration::from_secs(10)).build()?;
        let mut request =
            client.request(if body.is_some() { Method::POST } else { Method::GET }, url);
        if let Some((user, password)) = &self.login {
            request = request.basic_auth(user, Some(password));
        }
        if let Some(body) = body {
            request = request
                .header("content-type", "application/vnd.schemaregistry.v1+json")
                .body(body.to_string());
        }
        let response = request.send().await?;
        let (status, text) = (response.status(), response.text().await?);
        let answer = serde_json::from_str::<Value>(&text).unwrap_or_default();
        let refusal =
            format!("{status}: {}", excerpt(answer["message"].as_str().unwrap_or(&text), 300));
        match status {
            StatusCode::OK => Ok(Some(answer)),
            StatusCode::NOT_FOUND if answer["error_code"] == NO_SUCH_SCHEMA => Ok(None),
            StatusCode::REQUEST_TIMEOUT | StatusCode::TOO_MANY_REQUESTS => {
                Err(Failure::transient(refusal))
            }
            _ if status.is_client_error() => Err(Failure::fatal(refusal)),
            _ => Err(Failure::transient(refusal)),
        }
    }

    /// How long to go on asking for schema `id`.
    fn timeout_for(&self, id: u32) -> Duration {
        let mut missing = self.missing.lock();
        missing.retain(|_, since| since.elapsed() < Duration::from_secs(60));
        match missing.len() {
            0 => LONGEST_LAG,
            _ if missing.contains_key(&id) => Duration::ZERO,
            _ => LONGEST_LAG / 10,
        }
    }

    async fn fetch(&self, id: u32) -> Result<(), Failure> {
        let give_up = Instant::now() + self.timeout_for(id);
        let found = loop {
            match self.call(&["schemas", "ids", &id.to_string()], None).await? {
                Some(found) => break found,
                None if Instant::now() < give_up => {
                    tokio::time::sleep(Duration::from_millis(200)).await
                }
                None => {
                    self.missing.lock().insert(id, Instant::now());
                    return Ok(());
                }
            }
        };
        let text =
            found["schema"].as_str().ok_or_else(|| Failure::fatal("its answer has no schema"))?;
        let schema = match found["schemaType"].as_str().unwrap_or("AVRO") {
            "AVRO" if found["references"].as_array().is_some_and(|all| !all.is_empty()) => {
                return Err(Failure::fatal(format!(
                    "schema {id} refers to other subjects, which is not supported"
                )));
            }
            "AVRO" => Schema::parse_str(text)
                .map_err(|error| format!("schema {id} is not valid: {error}")),
            other => Err(format!("schema {id} is of the type {other}")),
        };
        self.known.write().insert(id, schema);
        Ok(())
    }

    async fn register(&self) -> Result<(), Failure> {
        let own = self.own.as_ref().ok_or_else(|| Failure::fatal("a sink needs `Avro::schema`"))?;
        let answer = self
            .call(&["subjects", &own.subject, "versions"], Some(json!({ "schema": own.text })))
            .await?;
        let id = answer.and_then(|it| u32::try_from(it["id"].as_u64()?).ok());
        let _ = own.id.set(id.ok_or_else(|| Failure::fatal("its answer has no id"))?);
        Ok(())
    }
}

/// A registry's ids are positive numbers of 32 bits, and it answers a request for another with an error.
fn unframe(bytes: &[u8]) -> Option<(u32, &[u8])> {
    let (id, value) = bytes.strip_prefix(&[0])?.split_first_chunk()?;
    Some((i32::from_be_bytes(*id).try_into().ok()?, value))
}

impl<T: Data> Format<T> for Avro {
    fn encode(&self, record: &T) -> Result<Vec<u8>, Misfit> {
        let own = self.own.as_ref().and_then(|own| Some((own.id.get()?, &own.schema)));
        let (id, schema) = own.ok_or("the schema has not been registered")?;
        let mut bytes = [&[0][..], &id.to_be_bytes()].concat();
        match writing::of_record(record, schema)? {
            // Confluent's serialisers give bytes that are a whole message no length.
            AvroValue::Bytes(value) => bytes.extend(value),
            value => {
                _ = GenericDatumWriter::builder(schema).build()?.write_value(&mut bytes, value)?
            }
        }
        Ok(bytes)
    }

    fn decode(&self, bytes: &[u8]) -> Result<T, Misfit> {
        let (id, mut rest) =
            unframe(bytes).ok_or("it does not begin with a zero byte and a schema's id")?;
        let known = self.known.read();
        let written = known.get(&id).ok_or_else(|| format!("the registry has no schema {id}"))?;
        let written = written.as_ref().map_err(String::clone)?;
        let value = match written {
            Schema::Bytes => AvroValue::Bytes(std::mem::take(&mut rest).to_vec()),
            _ => GenericDatumReader::builder(written).build()?.read_value(&mut rest)?,
        };
        if !rest.is_empty() {
            return Err(format!("{} bytes follow its value", rest.len()).into());
        }
        let read = self.own.as_ref().map_or(written, |own| &own.schema);
        let resolver = Resolver { written: Names::of(written)?, read: Names::of(read)? };
        Ok(T::deserialize(resolver.resolve(value, written, read)?)?)
    }

    fn load(&self, bytes: Option<&[u8]>) -> Option<Loading<'_>> {
        let id = match bytes {
            Some(bytes) => Some(
                unframe(bytes).map(|it| it.0).filter(|id| !self.known.read().contains_key(id))?,
            ),
            None if self.own.as_ref().is_some_and(|own| own.id.get().is_some()) => return None,
            None => None,
        };
        Some(Box::pin(async move {
            let loaded =
                if let Some(id) = id { self.fetch(id).await } else { self.register().await };
            loaded.map_err(|failure| {
                failure.context(format_args!("the schema registry at {}", self.registry))
            })
        }))
    }
}

impl fmt::Debug for Avro {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Avro").field("registry", &self.registry.as_str()).finish_non_exhaustive()
    }
}
