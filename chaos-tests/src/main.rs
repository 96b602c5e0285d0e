//! Runs the built-in workloads under chaos.

fn main() -> std::process::ExitCode {
    standfast_chaos::cli::main()
}
