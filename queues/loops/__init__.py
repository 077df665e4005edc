"""Event loops, threads and timers: everything that sleeps or wakes."""
