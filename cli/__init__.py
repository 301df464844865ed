"""The `olmo-hybrid` command. A subcommand calls the function of its name and shows the result."""
