"""Find and read users' files, on disk or on the hub, in every format."""
