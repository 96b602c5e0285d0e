# The daily work. `just --list` shows it.

# The tests that the README names
test:
    cargo test --workspace

# Install etcd, MinIO and the other servers that tests start. For Debian, as root, with micromamba and Go
servers:
    .ci/servers

# The tests that start servers. Those with partitions need root
test-servers *filter:
    PATH="$PWD/target/servers/bin:$PWD/target/minio/bin:$PATH" cargo test --workspace --all-features --test servers -- --test-threads=4 {{ filter }}

# Formatting, lints and docs, with warnings denied
lint:
    cargo fmt --all --check
    cargo clippy --workspace --all-targets --all-features -- -D warnings
    cargo clippy -p standfast --no-default-features -- -D warnings
    RUSTDOCFLAGS="-D warnings" cargo doc --workspace --all-features --no-deps --lib

# Format the code
fmt:
    cargo fmt --all

# Flights by airport and hour, while primaries are killed
demo:
    cargo run --bin flights -- --rate 2000 --kill-every 200ms

# Three ledger processes on etcd, of which the supervisor is killed
demo-cluster:
    examples/tools/three-nodes

# Three bank processes under load, of which one is killed
demo-bank:
    examples/tools/three-banks demo

# Three shops under load, through an upgrade, new certificates, a new disk and a restore
demo-operations:
    examples/tools/operate-shop

# Seeds in the simulator
chaos seeds="2000" *flags:
    cargo run --release -p standfast-chaos -- --seeds {{ seeds }} {{ flags }}

# Show that the simulator catches every planted bug
planted:
    cargo test --profile quick -p standfast-chaos --features planted-bugs --test planted -- --nocapture

# The runs that are too long for CI: 300,000 seeds, 2,000 kills, chaos in real time, the soak, and the fuzzers
long:
    just chaos 100000
    just chaos 50000 --clients
    just chaos 50000 --spill --changes
    just chaos 50000 --disks
    just chaos 50000 --actors
    just chaos 50000 --transactions
    just test-servers --ignored lose_no_seat every_fault wiped_disks kills_and_freezes thousand_kills 200_kills hundred_changes
    cargo build --release -p standfast-examples --bin ledger
    examples/tools/beyond-memory
    just chaos 50 --threads
    just chaos 50 --processes
    just bench soak
    just fuzz

# Fuzz the decoders and the file readers side by side, each within 1 GiB. Needs cargo-fuzz
fuzz seconds="1800" targets="stored settings text":
    chaos-tests/fuzz/run {{ seconds }} {{ targets }}

# Every benchmark, with the peers', or one of ours such as `just bench keyed-sum`
bench *arguments:
    {{ if arguments == "" { "examples/tools/all-benchmarks" } else { "cargo run --quiet --release -p standfast-examples --bin bench --features cluster -- " + arguments } }}

# The figures on real records beside Flink, timely and dbsp, and their chart. Needs what `just servers` installs
compare *parts:
    examples/tools/compare {{ parts }}

# A peer's benchmark, such as `just peer flink keyed-sum`
peer name *arguments:
    examples/peers/{{ name }}/run {{ arguments }}

# Install and use the crates from outside this checkout
outside:
    .ci/outside

# All that CI runs
ci:
    .ci/run
