"""Taking domains into production."""
