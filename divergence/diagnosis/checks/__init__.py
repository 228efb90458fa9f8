"""Each check holds two sides against one rule, and writes what it sees to the ledger."""
