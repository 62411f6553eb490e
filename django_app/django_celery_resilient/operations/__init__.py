"""What people do to jobs: the one implementation behind the admin and the command line."""
