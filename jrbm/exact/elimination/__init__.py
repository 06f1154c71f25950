"""Variable elimination: exact sums over binary variables that interact through small factors."""
