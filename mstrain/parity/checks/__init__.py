"""The checks that a comparison makes, and their tolerances."""
