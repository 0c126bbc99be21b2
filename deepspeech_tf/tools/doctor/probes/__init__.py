"""Each probe returns what it saw as data. Those that load foreign code run in a child process."""
