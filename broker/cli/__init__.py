"""The `stockade` command. Each subcommand's module is loaded only when it is used."""
