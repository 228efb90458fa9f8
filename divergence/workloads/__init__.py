"""Runs sides to find things out: each command's procedure, and the tests that prove a cause."""
