"""What people label with: a sheet to fill in, and a page that saves the same sheet."""
