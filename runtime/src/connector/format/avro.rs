//! Avro as Confluent frames it: a zero byte, the id of a schema in a registry, and the value.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use apache_avro::Schema;
use apache_avro::reader::datum::GenericDatumReader;
use apache_avro::writer::datum::GenericDatumWriter;
use parking_lot::RwLock;
use reqwest::{Method, StatusCode, Url};
use serde_json::{Value, json};

use super::{Format, Loading, Misfit};
use crate::base::data::Data;
use crate::base::error::{Error, ErrorKind, Result, excerpt, fail};
use crate::base::failure::Failure;

/// The registry's code for a schema that it does not have.
const NO_SUCH_SCHEMA: u64 = 40403;

/// Avro in Confluent's framing, with a schema registry.
///
/// A message is read with the schema that it names. One that names none of the registry's is a
/// poison record, while a registry that is down is waited for. Schemas that refer to other subjects
/// are not supported.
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
        Ok(Self { registry, login: None, own: None, known: Arc::default() })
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

    async fn fetch(&self, id: u32) -> Result<(), Failure> {
        let Some(found) = self.call(&["schemas", "ids", &id.to_string()], None).await? else {
            return Ok(());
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

fn unframe(bytes: &[u8]) -> Option<(u32, &[u8])> {
    let (id, value) = bytes.strip_prefix(&[0])?.split_first_chunk()?;
    Some((u32::from_be_bytes(*id), value))
}

impl<T: Data> Format<T> for Avro {
    fn encode(&self, record: &T) -> Result<Vec<u8>, Misfit> {
        let own = self.own.as_ref().and_then(|own| Some((own.id.get()?, &own.schema)));
        let (id, schema) = own.ok_or("the schema has not been registered")?;
        let mut bytes = [&[0][..], &id.to_be_bytes()].concat();
        let value = apache_avro::to_value(record)?.resolve(schema)?;
        GenericDatumWriter::builder(schema).build()?.write_value(&mut bytes, value)?;
        Ok(bytes)
    }

    fn decode(&self, bytes: &[u8]) -> Result<T, Misfit> {
        let (id, mut rest) =
            unframe(bytes).ok_or("it does not begin with a zero byte and a schema's id")?;
        let known = self.known.read();
        let written = known.get(&id).ok_or_else(|| format!("the registry has no schema {id}"))?;
        let reader = GenericDatumReader::builder(written.as_ref().map_err(String::clone)?);
        let reader =
            reader.maybe_reader_schema(self.own.as_ref().map(|own| &own.schema)).build()?;
        let value = reader.read_value(&mut rest)?;
        if !rest.is_empty() {
            return Err(format!("{} bytes follow its value", rest.len()).into());
        }
        Ok(apache_avro::from_value(&value)?)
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
