"""Every kind and operation through every interface, with baselines. See docs/benchmarks.md."""
