# No monitor.
