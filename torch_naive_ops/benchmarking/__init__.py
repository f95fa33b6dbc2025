"""Times the op table's benchmarks beside torch and the hardware floor: the work of `bench`."""
