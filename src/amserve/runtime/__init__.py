"""Process-level concerns: cgroup limits, the glibc allocator and signals."""
