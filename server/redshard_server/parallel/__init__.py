"""One model on several devices. Rank 0 schedules, and the other ranks follow its plans."""
