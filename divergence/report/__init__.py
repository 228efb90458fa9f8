"""Words a `Result` for people and programs. Nothing here needs torch."""
