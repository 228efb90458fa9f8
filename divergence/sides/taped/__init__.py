"""A runner for frameworks that have no dispatcher to watch. They report their layer boundaries to a tape."""
