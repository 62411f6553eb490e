"""Read-only queries and input parsing, shared by the admin and the command line."""
