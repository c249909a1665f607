"""The `td` command: flags, configs and messages. Nothing outside this folder imports it."""
