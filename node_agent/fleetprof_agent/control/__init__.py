"""What gives the engine its policies: the daemon and its operator, or a command on this host."""
