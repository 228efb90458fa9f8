"""Models, planted faults and a simulated device that the tests and benchmarks share."""
