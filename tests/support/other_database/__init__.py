"""A database backend of a vendor that the ledger does not support."""
