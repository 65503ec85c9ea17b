"""Components that several kinds of memory share: scaling, features, solvers, thresholds."""
