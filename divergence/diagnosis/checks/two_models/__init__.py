"""Two models that should compute the same. Their difference in form is meant, so only values are judged."""
