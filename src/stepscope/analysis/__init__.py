"""Pure functions from tables to tables. Nothing here knows a file format."""
