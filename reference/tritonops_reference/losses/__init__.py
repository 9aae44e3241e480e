"""Classification and box losses."""
