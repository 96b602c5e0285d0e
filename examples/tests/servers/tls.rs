//! Certificates and logins: between nodes, for the command, and towards etcd.

use std::time::Duration;

use standfast::{Cluster, Config, Tls};

use crate::cluster::Rig;
use crate::support::*;

#[tokio::test]
async fn mutual_tls_admits_only_nodes_of_the_same_authority() {
    let rig = Rig::new();
    let (ours, theirs) = (rig.scratch.authority("ours"), rig.scratch.authority("theirs"));
    let path = |name| rig.scratch.path(name);
    let trusts_us =
        Tls::trusting(path("ours.pem")).identity(path("theirs-node.pem"), path("theirs-node.key"));
    let port = free_port();
    let listen = format!("127.0.0.1:{port}");
    let first = rig.start(rig.config(rig.node("first").tls(ours.clone()).listen(&listen))).await;
    let mut events = first.events();
    let strangers = [
        ("plain", Tls::default(), "asks for a certificate"),
        ("other", theirs, "certificate"),
        ("forged", trusts_us, "alert"),
    ];
    let refusal = async |(name, tls, why): (&str, Tls, &str)| {
        let refused = failure_of(rig.job(), rig.config(rig.node(name).tls(tls))).await;
        assert!(refused.contains("the handshake with node") && refused.contains(why), "{refused}");
    };
    for stranger in strangers {
        refusal(stranger).await;
    }
    // A client that speaks TLS, and has no certificate at all.
    let client = format!("s_client -connect {listen} -CAfile ours.pem -ign_eof");
    let output = rig
        .scratch
        .command("openssl", &client)
        .stdin(std::process::Stdio::null())
        .output()
        .unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("certificate required"), "{output:?}");

    let second = rig.start(rig.config(rig.node("second").tls(ours))).await;
    loop {
        if let standfast::Event::NodeJoined { node, .. } = events.next().await.unwrap() {
            break assert_eq!(node, "second");
        }
    }
    rig.flows().await;
    within(second.protected()).await.unwrap();
    drop(first);
    rig.flows().await;
    assert!(second.report().failovers > 0 && second.report().rollbacks == 0);
}

#[tokio::test]
async fn renewed_certificates_are_used_with_no_restart_and_half_a_renewal_is_not() {
    let rig = Rig::new();
    let (old, new) = (rig.scratch.authority("old"), rig.scratch.authority("new"));
    let files = rig.scratch.authority("live");
    let install = |from: &str, ending: &str| {
        rig.scratch.write(&format!("live{ending}"), rig.scratch.read(&format!("{from}{ending}")))
    };
    [".pem", "-node.pem", "-node.key"].iter().for_each(|it| install("old", it));
    let _first = rig.start(rig.config(rig.node("first").tls(files))).await;
    install("new", "-node.pem");
    within(rig.start(rig.config(rig.node("second").tls(old.clone()))).await.stop()).await.unwrap();
    [".pem", "-node.key"].iter().for_each(|it| install("new", it));
    let refused = failure_of(rig.job(), rig.config(rig.node("third").tls(old))).await;
    assert!(refused.contains("certificate"), "{refused}");
    within(rig.start(rig.config(rig.node("fourth").tls(new))).await.protected()).await.unwrap();
}

#[tokio::test]
async fn the_command_is_served_over_the_network_only_with_a_certificate() {
    use standfast::internal::{Console, Instruction};

    let status = async |tls: &Tls, address: &str| {
        let config = Config::new().cluster(Cluster::new().tls(tls.clone()));
        let mut node = Console::remote(&config, Some(address)).await?;
        node.ask(&Instruction::Status { json: false }, |_| Ok::<_, standfast::Error>(())).await?;
        Ok::<_, standfast::Error>(node.node().map(str::to_owned))
    };
    for has_tls in [true, false] {
        let (rig, listen) = (Rig::new(), format!("127.0.0.1:{}", free_port()));
        let ours = if has_tls { rig.scratch.authority("ours") } else { Tls::default() };
        let _node = rig.start(rig.config(rig.node("a").tls(ours.clone()).listen(&listen))).await;
        let theirs = rig.scratch.authority("theirs");
        let path = |name| rig.scratch.path(name);
        let forged = Tls::trusting(path("ours.pem"))
            .identity(path("theirs-node.pem"), path("theirs-node.key"));
        for stranger in [Tls::default(), theirs, forged] {
            assert!(status(&stranger, &listen).await.is_err());
        }
        match status(&ours, &listen).await {
            Ok(node) => assert!(has_tls && node.as_deref() == Some("a")),
            Err(error) => {
                assert!(!has_tls && error.to_string().contains("cannot tell who calls"), "{error}")
            }
        }
    }
}

#[tokio::test]
async fn etcd_is_used_through_tls_with_a_login() {
    let scratch = Scratch::new();
    let tls = scratch.authority("ca");
    let flags = "--cert-file ca-node.pem --key-file ca-node.key --trusted-ca-file ca.pem --client-cert-auth";
    let rig = Rig::with_etcd(scratch, "https", flags);
    for order in ["user add root:secret", "user grant-role root root", "auth enable"] {
        let line = format!(
            "--endpoints {} --cacert ca.pem --cert ca-node.pem --key ca-node.key {order}",
            rig.url
        );
        until(|| rig.scratch.command("etcdctl", &line).output().unwrap().status.success());
    }
    let config = |tls: &Tls, password| {
        let node = rig.node("a").etcd_tls(tls.clone()).etcd_login("root", password);
        // etcd checks a password slowly on purpose, and gets twice the failure timeout to answer.
        rig.config(node.failure_timeout(Duration::from_secs(30))).retry_for(Duration::from_secs(1))
    };
    assert!(!format!("{:?}", config(&tls, "secret")).contains("secret"));
    let refused = failure_of(rig.job(), config(&tls, "wrong")).await;
    assert!(
        refused.contains("etcd at https") && refused.contains("authentication failed"),
        "{refused}"
    );
    let refused = failure_of(rig.job(), config(&rig.scratch.authority("other"), "secret")).await;
    assert!(refused.contains("certificate"), "{refused}");
    rig.scratch.write("password", "secret\r\n");
    let node = rig.node("a").etcd_tls(tls).etcd_login_from("root", rig.scratch.path("password"));
    let _running = rig.start(rig.config(node.failure_timeout(Duration::from_secs(30)))).await;
    rig.flows().await;
}
