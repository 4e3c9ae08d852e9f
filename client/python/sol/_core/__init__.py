"""What the adapters share: settings, requests to the daemon, counters, the log, guards and programs."""
