"""One module per subcommand, each with a `run_command(options)` function."""
