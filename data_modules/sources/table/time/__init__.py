"""Time columns: their spelling, their zones, and steps at the ends that are amiss."""
