"""Running a matrix of comparisons, and reporting on it."""
