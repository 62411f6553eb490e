"""The test kit: jobs on the real ledger and a virtual clock, with no broker and no worker."""
