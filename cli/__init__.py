"""The `olmo-hybrid` command. Each subcommand is a thin shell over the function of its name."""
