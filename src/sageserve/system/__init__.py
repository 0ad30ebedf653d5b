"""Linux facilities: processes, memory, descriptors, threads and the watchdog."""
