"""The subcommands. Each module has `add_parser`, and imports what it needs only when it runs, so --help is quick."""
