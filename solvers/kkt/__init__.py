"""Ways to solve the Newton system of the interior-point method."""
