"""The numbers that are read in every step, and the triggers that they set off."""
