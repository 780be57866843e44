"""Everything between HTTP bodies and Python values."""
