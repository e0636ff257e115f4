"""Groups triggers into incidents, follows each to its end, and has it replayed once."""
