"""Reading of tables from CSV and .xlsx files."""
