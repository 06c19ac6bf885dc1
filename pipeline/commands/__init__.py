"""One file a command. Each is a frozen request that can be run, resumed and sent as JSON."""
