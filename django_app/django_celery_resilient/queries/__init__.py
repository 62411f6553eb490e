"""What people ask of the ledger, in the admin and on the command line."""
