"""Long runs under random faults, judged by a ledger that the library cannot touch."""
