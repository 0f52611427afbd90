fn main() -> std::process::ExitCode {
    restitch::cli::main()
}
