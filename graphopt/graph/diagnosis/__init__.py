"""What is wrong with a model that has no solution, and what would mend it."""
