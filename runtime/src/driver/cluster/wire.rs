//! The greetings that open a connection.

use serde::{Deserialize, Serialize};
use standfast_replication::HostId;

use crate::base::codec::{FrameKind, Packet};
use crate::base::error::{Result, fail};
use crate::dataflow::shape::Shape;

/// It rises with any change to [`Hello`], to a `NodeMessage`, or to what they hold.
pub(super) const VERSION: u16 = FrameKind::Message.version();
/// A stranger gets no further than this.
pub(super) const LARGEST_GREETING_BYTES: usize = 4 << 20;

/// The first frame in each direction. Its form is the same in all versions.
#[derive(Serialize, Deserialize)]
pub(super) struct Greeting {
    pub(super) version: u16,
    pub(super) node: String,
    pub(super) host: HostId,
    /// A [`Hello`].
    pub(super) hello: Packet,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Hello {
    pub(super) cluster: String,
    pub(super) job: String,
    pub(super) store: u64,
    pub(super) shape: Shape,
    /// The same on both connections of a link.
    pub(super) link: u64,
}

impl Greeting {
    /// What the node that sent this has to say, or why it cannot work with the one that is `ours`.
    pub(super) fn check(&self, node: &str, ours: &Hello) -> Result<&Hello> {
        let (name, version) = (&self.node, self.version);
        if version != VERSION {
            fail!(
                Incompatible,
                "node `{name}` has wire version {version}, and node `{node}` has {VERSION}"
            );
        }
        const CURE: &str = "give the new program a higher `Job::version`, or stop all nodes";
        let theirs = self.hello.get::<Hello>()?;
        let is_same_version = ours.shape.program == theirs.shape.program;
        let difference = if (&theirs.cluster, &theirs.job) != (&ours.cluster, &ours.job) {
            format!("it runs the job `{}` in the cluster `{}`", theirs.job, theirs.cluster)
        } else if name == node {
            "they have the same name; give each its own `cluster.node`".to_owned()
        } else if let Some(operator) =
            ours.shape.first_difference(&theirs.shape).filter(|_| is_same_version)
        {
            format!("their job graphs differ at `{operator}`; {CURE}")
        } else if let Some(operator) =
            ours.shape.first_other_signature(&theirs.shape).filter(|_| is_same_version)
        {
            format!("their programs give `{operator}` other types or parameters; {CURE}")
        } else if theirs.store != ours.store {
            "they have different stores; `checkpoint.store` must be shared by all nodes".to_owned()
        } else {
            return Ok(theirs);
        };
        fail!(Incompatible, "node `{node}` cannot work with node `{name}`: {difference}")
    }
}

#[cfg(test)]
mod tests {
    use std::io;
    use std::time::Duration;

    use serde::de::DeserializeOwned;

    use super::*;
    use crate::base::codec;
    use crate::driver::frames::read;
    use crate::engine::node::NodeMessage;

    /// Frames that two nodes exchanged: a greeting, and then messages.
    const SAMPLE: &[u8] = include_bytes!("../../../tests/samples/wire-3");

    async fn next<T: DeserializeOwned>(stream: &mut &[u8], kind: FrameKind) -> io::Result<T> {
        read(stream, (kind, LARGEST_GREETING_BYTES), Duration::from_secs(60)).await
    }

    #[tokio::test]
    async fn the_sample_of_this_version_is_read_and_written_alike() {
        let mut stream = SAMPLE;
        let greeting: Greeting = next(&mut stream, FrameKind::Greeting).await.unwrap();
        assert_eq!(greeting.version, VERSION);
        let mut written = codec::frame(FrameKind::Greeting, &greeting).unwrap();
        while !stream.is_empty() {
            written.extend(
                next::<NodeMessage>(&mut stream, FrameKind::Message)
                    .await
                    .unwrap()
                    .frame()
                    .unwrap(),
            );
        }
        assert!(
            written == SAMPLE && SAMPLE.len() > 2000,
            "a change of the wire needs a new version"
        );
    }

    #[tokio::test]
    async fn a_node_of_another_version_is_refused_by_name() {
        let known: Greeting = next(&mut { SAMPLE }, FrameKind::Greeting).await.unwrap();
        let hello = known.hello.get::<Hello>().unwrap().clone();
        assert!(known.check("ours", &hello).is_ok());
        let released: [&[u8]; 2] = [
            include_bytes!("../../../tests/samples/wire-1"),
            include_bytes!("../../../tests/samples/wire-2"),
        ];
        for (version, mut sample) in (1..).zip(released) {
            let earlier: Greeting = next(&mut sample, FrameKind::Greeting).await.unwrap();
            let refusal = earlier.check("ours", &hello).err().unwrap().to_string();
            assert!(
                refusal.ends_with(&format!("` has wire version {version}, and node `ours` has 3")),
                "{refusal}"
            );
        }
    }

    #[tokio::test]
    async fn a_flipped_bit_anywhere_in_a_frame_is_noticed() {
        let frame = NodeMessage::Cancel(7).frame().unwrap();
        for bit in 0..8 * frame.len() {
            let mut damaged = frame.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            assert!(next::<NodeMessage>(&mut &damaged[..], FrameKind::Message).await.is_err());
        }
    }

    #[test]
    fn its_names_are_pinned() {
        crate::base::codec::assert_pinned::<Greeting>("greeting-1");
        crate::base::codec::assert_pinned::<Hello>("hello-3");
    }
}
