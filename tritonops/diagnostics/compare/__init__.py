"""`compare` and `compare_cases`: results side by side."""
